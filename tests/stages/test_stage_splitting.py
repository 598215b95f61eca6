"""`split` and `merge`."""

import copy

import pytest
import torch
from torch import nn

import gradwire as gw
from support.compare import assert_bit_equal
from support.models import resnet18, small_decoder, small_network
from support.stages import Chain, Lambda, assert_same_step


def apart(stages):
    """Each stage from a message of its own, as if from its own file."""
    return [gw.loads(gw.dumps(stage)) for stage in stages]


def names(stage):
    return {name.rpartition(".")[0] for name in stage.state_dict()}


def test_cuts_inside_a_residual_block():
    model = resnet18(classes=5, width=4)
    model.layer2[0].spare = nn.Linear(2, 2)
    after = ["layer3.0.relu#1", "layer1.0.bn1"]
    stages = apart(gw.split(model, (torch.randn(2, 3, 64, 64),), after=after))

    assert list(stages[0](torch.randn(2, 3, 64, 64))) == ["layer1.0.bn1", "maxpool"]
    assert names(stages[0]) == {"conv1", "bn1", "layer1.0.conv1", "layer1.0.bn1"}
    assert "layer2.0.spare" in names(stages[1])
    model.load_state_dict(gw.merge(stages))
    for mode in (True, False):
        for batch in (1, 3):
            x = torch.randn(batch, 3, 64, 64)
            assert_same_step(Chain(stages).train(mode), model.train(mode), x)


def test_stages_run_in_different_modes():
    model = small_network()
    front, back = gw.split(model, torch.randn(3, 4), after=["0"])
    front.eval().requires_grad_(False)
    model[0].eval().requires_grad_(False)
    assert_same_step(Chain([front, back]), model, torch.randn(6, 4))
    with pytest.raises(gw.GraphError, match="Expected more than 1 value per channel"):
        back(front(torch.randn(1, 4)))


def test_a_decoder_runs_at_other_batch_sizes_and_lengths():
    model = small_decoder()
    with pytest.warns(UserWarning, match=r"tied across a cut: .*wte.weight = model.lm_head.weight"):
        stages = gw.split(
            model, (torch.randint(64, (2, 9)),), after=["model.transformer.h.0"], free=(0, 1)
        )
    chain = Chain(gw.loads(gw.dumps(stages)))
    for mode in (True, False):
        for shape in [(5, 32), (1, 4), (3, 1), (1, 1)]:
            x = torch.randint(64, shape)
            assert_same_step(chain.train(mode), model.train(mode), x, exact=False)


def test_tied_weights_are_reported_and_must_agree_to_merge():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    with pytest.warns(UserWarning, match=r"tied across a cut: 0\.weight = 2\.weight"):
        stages = gw.split(model, torch.randn(3, 4), after=["1"])
    assert_same_step(Chain(stages), model, torch.randn(2, 4))

    front, back = apart(stages)
    assert back.tied_names == {"2.weight": ["0.weight", "2.weight"]}
    assert_bit_equal(gw.merge([front, back]), model.state_dict())
    back.get_parameter("2.weight").data += 1
    with pytest.raises(gw.GraphError, match=r"different values for 0\.weight = 2\.weight"):
        gw.merge([front, back])


@pytest.mark.filterwarnings("ignore:tied across a cut")
@pytest.mark.parametrize("tie", ["two names", "one module", "three stages"])
def test_no_part_of_a_tied_weight_s_gradient_is_accumulated(tie):
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), torch.randn(3, 4)
    if tie == "one module":
        model[3] = model[0]
    model[3].weight = model[0].weight
    if tie == "three stages":
        model[2].weight = model[0].weight
    stages = gw.split(model, x, after=["1", "2"])

    def step(parts):
        whole = nn.Sequential(*parts)
        optimizer = torch.optim.SGD(whole.parameters(), 0.1)
        optimizer.zero_grad()
        whole(x).sum().backward()
        optimizer.step()

    alone = [*gw.loads(gw.dumps(stages[:2])), gw.loads(gw.dumps(stages[2]))]
    with pytest.raises(gw.GraphError, match=r"0\.\w+ = .*3\.\w+ is tied across a cut"):
        nn.Sequential(*alone)(x).sum().backward()
    assert all(alone[2].get_parameter(name).grad is None for name in alone[2].tied_names)
    with torch.no_grad():
        assert_bit_equal(nn.Sequential(*alone)(x), model(x))
    assert_bit_equal(gw.merge(alone), model.state_dict())
    step([gw.loads(gw.dumps(stage.untie())) for stage in alone])

    frozen = apart(stages)
    for stage in frozen:
        for name in stage.tied_names:
            stage.get_parameter(name).requires_grad_(False)
    step(frozen)
    step(stages)
    step(model)
    assert_bit_equal(gw.merge(stages), model.state_dict())


@pytest.mark.filterwarnings("error", "ignore:tied across a cut")
def test_stages_that_share_a_tied_weight_can_be_copied_sent_and_traced_after_a_backward():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    model[1].weight = model[0].weight
    chain = nn.Sequential(*gw.split(model, x, after=["0"]))
    chain(x).sum().backward()
    chain.zero_grad()
    assert_bit_equal(gw.loads(gw.dumps(chain(x))).detach(), model(x).detach())
    model(x).sum().backward()
    for each in copy.deepcopy(chain), gw.stage(chain, x), chain:
        each(x).sum().backward()
        assert_bit_equal(each.get_parameter("0.0.weight").grad, model[0].weight.grad)


class EarlyExits(nn.Module):
    def __init__(self, heads_last):
        super().__init__()
        self.heads_last = heads_last
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)) for _ in range(3))
        self.exits = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)) for _ in range(3)
        )

    def forward(self, x):
        outputs = []
        for block, head in zip(self.blocks, self.exits, strict=True):
            x = block(x)
            outputs.append(x if self.heads_last else head(x))
        if self.heads_last:
            outputs = [head(x) for head, x in zip(self.exits, outputs, strict=True)]
        return tuple(outputs)


@pytest.mark.parametrize("heads_last", [False, True])
def test_each_stage_has_its_own_exit(heads_last):
    model = EarlyExits(heads_last)
    stages = apart(gw.split(model, torch.randn(3, 4), after=["blocks.0", "blocks.1"]))
    for number, stage in enumerate(stages):
        assert names(stage) == {f"blocks.{number}.0", f"exits.{number}.0", f"exits.{number}.1"}
    assert [stage.exit_keys for stage in stages] == [["output[0]"], ["output[1]"], []]
    x = torch.randn(5, 4)
    assert_bit_equal(copy.deepcopy(stages[0])(x)["output[0]"], copy.deepcopy(model)(x)[0])
    assert_same_step(Chain(stages), model, x)


@pytest.mark.filterwarnings("error")
def test_a_head_that_all_exits_share_is_not_torn_apart():
    model = EarlyExits(heads_last=True)
    model.exits = nn.ModuleList([model.exits[0]] * 3)
    stages = apart(gw.split(model, torch.randn(3, 4), after=["blocks.0", "blocks.1"]))
    assert_same_step(Chain(stages), model, torch.randn(5, 4))


def size_outlives_its_tensor(module, x):
    pooled = module.pool(module.fc(x).mean(1))
    return module.last(pooled) * (x.shape[1] if x.shape[1] > 1 else -1)


def write_through_a_view_after_the_cut(module, x):
    y = module.fc(x)
    view = module.pool(y[..., :2])
    view.mul_(3)
    return module.last(y)


def cut_under_no_grad(module, x):
    with torch.no_grad():
        y = module.pool(module.fc(x)).sin()
    return module.last(y) + x


@pytest.mark.parametrize(
    "forward", [size_outlives_its_tensor, write_through_a_view_after_the_cut, cut_under_no_grad]
)
def test_what_crosses_a_cut(forward):
    model = Lambda(forward, pool=nn.Identity(), last=nn.Linear(4, 4))
    chain = Chain(apart(gw.split(model, torch.randn(2, 3, 4), after=["pool"], free=(0, 1))))
    for shape in [(4, 5, 4), (1, 5, 4), (4, 1, 4), (1, 1, 4)]:
        assert_same_step(chain, model, torch.randn(shape))


def test_a_later_argument_is_handed_on():
    model = Lambda(lambda m, x, y: m.last(m.fc(x)) * y, last=nn.Linear(4, 4))
    chain = Chain(gw.split(model, (torch.randn(3, 4), torch.randn(3, 4)), after=["fc"]))
    assert_same_step(chain, model, torch.randn(2, 4), torch.randn(2, 4))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (["nothing"], "no submodule 'nothing'; its children are fc, idle"),
        (["fc"], 'runs more than once: name one call, such as "fc#1"'),
        (["fc#1", "fc#1"], "twice"),
        (["idle"], "cannot cut after idle"),
    ],
)
def test_bad_cuts(after, message):
    model = Lambda(lambda m, x: m.fc(m.fc(x)), idle=nn.ReLU())
    with pytest.raises(ValueError, match=message):
        gw.split(model, torch.randn(3, 4), after=after)
