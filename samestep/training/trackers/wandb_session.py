"""What the W&B client keeps for a whole process: its environment and its background service."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

SERVICE_NAME = "wandb-core"
TEARDOWN_SECONDS = 5.0


class Session:
    """Leaves the process as it found it. A service that the caller had started is used and left alone.

    The client starts its service in a session of its own, out of reach of Ctrl-C, and the service ends by
    itself if this process is killed.
    """

    def __init__(self, folder: Path | None = None) -> None:
        import wandb

        self._teardown = wandb.teardown
        self._owned = "WANDB_SERVICE" not in os.environ

        # Unless it is silent, `login` asks the server for a name to greet.
        wanted = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        if folder:  # these have no setting; unset, tables and logs pile up in the home folder
            wanted |= {"WANDB_DATA_DIR": str(folder / "data"), "WANDB_CACHE_DIR": str(folder / "cache")}
        self._variables = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(self._variables)

    def stop_service(self) -> None:
        """Ask the service to end, and kill it if it does not: the client would wait for ever at exit."""
        if not self._owned:
            return

        asking = threading.Thread(target=self._ask_to_end, daemon=True)
        asking.start()
        try:
            asking.join(TEARDOWN_SECONDS)
        finally:
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == SERVICE_NAME:
                        child.kill()
                        child.wait(TEARDOWN_SECONDS)
            os.environ.pop("WANDB_SERVICE", None)  # or the next run would look for the dead service

    def end(self) -> None:
        try:
            self.stop_service()
        finally:
            for name in self._variables:
                os.environ.pop(name, None)

    def _ask_to_end(self) -> None:
        with suppress(Exception, SystemExit):  # it exits with the status of a service that died
            self._teardown()
