from benchmarks.__main__ import row
from benchmarks.rig import Result


def test_a_row_shows_the_medians_and_the_spread_of_the_ratio():
    result = Result.of_rounds("Relay", "ns", [300, 400, 200], [1000, 1000, 1000], 0.35)
    assert row(result) == "| Relay | ns | 300 | 1,000 | 0.30 | 0.20 to 0.40 | 0.35 x | met |"


def test_a_goal_for_every_round_is_missed_by_the_worst():
    result = Result.of_rounds("Poll", "ms", [18, 21, 19], goal=20, in_every_round=True)
    assert row(result) == "| Poll | ms | 19 |  |  | 18 to 21 | 20 in every round | **missed** |"


def test_a_single_figure_has_no_spread():
    assert row(Result("Sidecar", "MB", 65, goal=70)) == "| Sidecar | MB | 65 |  |  |  | 70 | met |"
