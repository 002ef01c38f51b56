"""Every private name of torch that the agent uses. tests/torch_internals fails when torch moves one."""
