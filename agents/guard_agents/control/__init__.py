"""The agent's side of the coordinator: registration, heartbeats, decisions and the record of incidents."""
