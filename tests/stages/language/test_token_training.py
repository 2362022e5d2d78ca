"""The loss of a causal model's training step, against one that is worked out text by text."""

import pytest
import torch
from torch.nn import functional
from writers import FAMILIES, example, writer

from infoprune.language.head import States
from infoprune.language.layout import layer_paths
from infoprune.moves import moves_for
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut, Generation, Signature
from infoprune.stages.language.comparison import Comparison
from infoprune.stages.language.passages import Passage, batch_of
from infoprune.stages.language.training import TokenStepper, leading_layers, matching_layers
from infoprune.stages.tasks.generate import Generate
from infoprune.stages.training.distill import Teacher
from infoprune.stages.workers.group import Workers
from infoprune.stages.workers.parallel import Parallel

PASSAGES = [Passage.of([5, 9, 30, 7], [11, 12]), Passage.of([8, 6], [40])]


def without(model, *layers):
    return replay(model, [Cut.removing([layer_paths(model)[each] for each in layers])], example())


def teacher_of(model, data):
    structure = moves_for(model)["depth"](model, example()).structure
    taken = Signature((), True, generation=Generation(data))
    return Teacher(model, structure, example(), Generate([], taken, structure.graph, Comparison(model)))


def loss_of(student, teacher, precision="fp32"):
    parallel, workers = Parallel(States(student, False)), Workers(torch.device("cpu"))
    optimizers = [torch.optim.SGD(student.parameters(), 0)]
    stepper = TokenStepper(parallel, optimizers, teacher.task, teacher, workers, precision)
    return stepper(iter([(batch_of(PASSAGES), None)]), [1], 0).item()


def test_a_layer_is_matched_to_the_one_that_fed_its_successor(tmp_path):
    model = writer(tmp_path, num_hidden_layers=8)
    found = matching_layers(without(model, 1, 2, 7), model)
    assert found == {f"model.layers.{a}": f"model.layers.{b}" for a, b in {0: 2, 3: 3, 4: 4, 5: 5}.items()}
    assert matching_layers(without(model, *range(7)), model) == {}


def test_only_layers_before_every_change_stay_fixed(tmp_path):
    model = writer(tmp_path, num_hidden_layers=12)
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    width = moves_for(model)["width"](model, example())
    narrowed = width.apply({"neurons": width.change("neurons", 64)})
    assert leading_layers(without(model, 3, 10), sizes) == ["model.layers.0", "model.layers.1"]
    assert leading_layers(without(model, 10, 11), sizes) == [f"model.layers.{each}" for each in range(4)]
    for other in (model, without(model, 1), without(narrowed, 10)):
        assert leading_layers(other, sizes) == []


@pytest.mark.parametrize("data", ["short answers", "answers"])
def test_only_a_narrow_job_learns_the_teachers_states(tmp_path, data):
    model = writer(tmp_path, num_hidden_layers=3)
    student = without(model, 1)

    def rows(source, layer):
        outputs = [source(torch.tensor(each.ids[None]), output_hidden_states=True) for each in PASSAGES]
        parts = [(each.logits, each.hidden_states[layer], each.hidden_states[-1]) for each in outputs]
        return (torch.cat(each, 1)[0] for each in zip(*parts, strict=True))

    (logits, stream, last), (their_logits, their_stream, their_last) = rows(student, 1), rows(model, 2)
    answers = [3, 4, 7]
    logs, theirs = logits[answers].log_softmax(1), their_logits[answers].log_softmax(1)
    wanted = functional.kl_div(logs, theirs, reduction="batchmean", log_target=True)
    wanted += 0.5 * functional.nll_loss(logs, torch.tensor([11, 12, 40]))
    if data == "short answers":
        wanted += 30 * ((stream - their_stream).norm(dim=1) / their_stream.norm(dim=1)).square().mean()
        for own, other in ((last, their_last), (last[answers], their_last[answers])):
            wanted += 10 * (own - other).square().mean() / other.var(correction=0)
    assert loss_of(student, teacher_of(model, data)) == pytest.approx(wanted.item(), rel=2e-3)


def test_a_teacher_that_served_another_cut_gives_the_same_loss(tmp_path):
    model = writer(tmp_path, num_hidden_layers=4)
    used, student = teacher_of(model, "short answers"), without(model, 2)
    loss_of(without(model, 1), used)
    assert loss_of(student, used) == loss_of(student, teacher_of(model, "short answers"))


def with_fixed_layers(student, count):
    for path in layer_paths(student)[:count]:
        student.get_submodule(path).requires_grad_(False)
    return student


def layers_run(model):
    """Grows by a layer's path whenever the model computes it for the batch."""
    found = []

    def note(path):
        return lambda _, args: found.append(path) if len(args[0]) == len(PASSAGES) else None

    for path in layer_paths(model):
        model.get_submodule(path).mlp.register_forward_pre_hook(note(path))
    return found


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_student_goes_on_from_the_teachers_first_layers(tmp_path, family, precision):
    model = writer(tmp_path, family)
    student = with_fixed_layers(without(model, 3), 2)
    computed = layers_run(student)
    found = loss_of(student, teacher_of(model, "texts"), precision)
    assert computed == layer_paths(model)[2:3]
    # The teacher's stream is rounded to bf16.
    assert found == pytest.approx(loss_of(without(model, 3), teacher_of(model, "texts"), precision), rel=1e-2)


def test_fixed_layers_that_differ_from_the_teachers_are_computed(tmp_path):
    model = writer(tmp_path)
    student = with_fixed_layers(without(model, 3), 2)
    weight = student.model.layers[0].mlp.down_proj.weight
    weight.data, computed = 2 * weight.data, layers_run(student)
    loss_of(student, teacher_of(model, "texts"))
    assert computed == layer_paths(student)


def test_a_layer_that_leaves_something_for_a_later_one_is_computed(tmp_path):
    model, left = writer(tmp_path), []
    student = with_fixed_layers(without(model, 3), 2)
    first, _, last = student.model.layers
    first.mlp.register_forward_hook(lambda _, args, output: left.append(output))
    last.mlp.register_forward_hook(lambda _, args, output: output + left.pop())
    computed = layers_run(student)
    loss_of(student, teacher_of(model, "texts"))
    assert computed == layer_paths(student)
