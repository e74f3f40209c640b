from covey.training.balance import Load, plan_moves


def moved(loads, ranks=2):
    return {load.group: target for load, target in plan_moves(loads, ranks)}


def test_even_ranks_move_nothing():
    assert moved([Load(100, 0, 0), Load(98, 1, 1), Load(7, 2, 0), Load(5, 3, 1)]) == {}


def test_idle_ranks_take_the_surplus():
    assert moved([Load(30, 0, 0), Load(29, 1, 0), Load(28, 2, 0), Load(0, 3, 1)], ranks=3) == {1: 1, 2: 2}


def test_a_group_that_cannot_move_makes_others_leave():
    assert moved([Load(30, 0, 0, movable=False), Load(40, 1, 0), Load(5, 2, 1)]) == {1: 1, 2: 0}
