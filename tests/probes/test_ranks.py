from stackbisect.probes.ranks import blame_rank
from stackbisect.process import Completed


def test_the_guilty_rank_is_found_when_the_launcher_ends_it_too():
    output = (
        "[0]<stderr>:RuntimeError: Horovod has been shut down.\n"
        "[1]<stderr>:ValueError: bad sum\n[1]<stderr>:Terminated\nExit code: 1\n"
    )
    assert blame_rank(Completed(1, output, False, 1.0, "")).output == "ValueError: bad sum"
