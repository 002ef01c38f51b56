"""Gives each Python on the imitation its kernels as it imports torch, so that scripts need no edit."""

from wrapt import register_post_import_hook

register_post_import_hook("tests.imitation.kernels:install", "torch")
