from pathlib import Path
from typing import Annotated

import typer

from guard.system.paths import user_path


def serve(
    dir: Annotated[Path, typer.Option(help="The folder for the journal.")] = Path("runs"),
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where agents connect.")
    ] = "127.0.0.1:7450",
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where /metrics and /healthz are served.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="A PEM certificate chain, in place of one made in --dir.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM private key.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="With no token, answer anyone who can connect.")
    ] = False,
    allow_plaintext: Annotated[
        bool, typer.Option("--allow-plaintext", help="Take tokens beyond loopback without TLS.")
    ] = False,
) -> None:
    """Run a coordinator for many jobs, which find it through GUARD_ADDRESS.

    It reads GUARD_TOKEN (for agents), GUARD_OPERATOR_TOKEN and GUARD_WEBHOOK.
    With no token it answers only your own account.
    """
    from guard.coordinator import standalone

    cert, key = (path and user_path(path) for path in (tls_cert, tls_key))
    folder = user_path(dir)
    access = standalone.access_for(
        folder, listen, cert, key, allow_anonymous=allow_anonymous, allow_plaintext=allow_plaintext
    )
    standalone.serve(folder, listen, metrics, access)
