from pathlib import Path
from typing import Annotated

import typer

from guard.paths import user_path


def serve(
    dir: Annotated[Path, typer.Option(help="The folder for the journal.")] = Path("runs"),
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where agents connect.")
    ] = "127.0.0.1:7450",
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where /metrics and /healthz are served.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="A PEM certificate chain, which turns TLS on.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM private key.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without a token.")
    ] = False,
) -> None:
    """Run a coordinator for many jobs, which find it through GUARD_ADDRESS.

    It reads GUARD_TOKEN (for agents), GUARD_OPERATOR_TOKEN and GUARD_WEBHOOK.
    """
    from guard.coordinator import standalone

    cert, key = (path and user_path(path) for path in (tls_cert, tls_key))
    standalone.serve(
        user_path(dir), listen, metrics, standalone.access_for(listen, cert, key, allow_anonymous)
    )
