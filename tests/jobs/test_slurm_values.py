"""Single values as sacct prints them."""

from racktel.jobs.importers.slurm.values import amount


def test_a_size_whose_unit_is_a_question_mark_is_unknown():
    assert amount("16?") is None
    assert (amount("0?"), amount("16G")) == (0, 16 * 2**30)
