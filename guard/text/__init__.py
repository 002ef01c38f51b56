"""Text for people, and from them: safe display, progress lines, charts and decoding."""
