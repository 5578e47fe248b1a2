"""The command line of horovodrun."""

from collections.abc import Sequence

from stackbisect.config.cell import Controller


def horovodrun(ranks: int, controller: Controller, program: Sequence[str]) -> list[str]:
    # Open MPI would otherwise look for ssh, even to start ranks on this machine.
    prefix = ["env", "OMPI_MCA_plm=isolated"] if controller is Controller.MPI else []
    placement = ["-np", str(ranks), "-H", f"localhost:{ranks}"]
    return [*prefix, "horovodrun", *placement, f"--{controller.value}", *program]
