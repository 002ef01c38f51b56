from guard.cli.run_options import DEFAULT_TIMEOUT, AsJson, Dir, Name, Timeout


def stop(name: Name, dir: Dir = None, timeout: Timeout = DEFAULT_TIMEOUT, as_json: AsJson = False) -> None:
    """Save a live run at its next step, and stop it. If the save fails, the run trains on."""
    from guard.cli.operator import LiveRun
    from guard.records import Command

    LiveRun(dir, name).order(Command(verb="stop"), timeout, as_json)
