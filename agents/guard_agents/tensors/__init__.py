"""Small tools on tensors and modules, shared by the agent and the checkpoint code."""
