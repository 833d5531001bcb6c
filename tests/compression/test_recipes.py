from types import SimpleNamespace

from edgediag.compression import recipes
from edgediag.compression.search_space import StudentBuilder
from edgediag.graph import cost
from edgediag.spec.target import load_target
from tests import zoo


def test_plan_accepts_slower_shapes_when_teacher_exceeds_budget(monkeypatch):
    monkeypatch.setattr(recipes, "estimate_latency_us", lambda *_: 1.0)
    teacher, _, _, windows = zoo.capture_teacher(zoo.build_flattened_branches(), zoo.TWO_SENSORS)
    builder = StudentBuilder(teacher.graph(), windows)
    context = SimpleNamespace(builder=builder, target=load_target("cpu"))

    def fits_budget(graph):
        return cost.compute_size(graph).parameters <= 600

    assert not fits_budget(teacher.graph())
    assert not recipes.plan_shapes(context, fits_budget, retrain=False, must_shrink=False)
    shapes = recipes.plan_shapes(context, fits_budget, retrain=False, must_shrink=True)
    assert shapes
    assert all(fits_budget(builder.build_unfitted(shape, shape.width)) for shape in shapes)
