"""Each mistake in what a step computes gets one warning with its line, and its sound look-alikes get none."""

import gc
import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from guard_agents.torch_internals.graphs import can_read_saved_tensors
from tests.support.training import Job, assert_same_bits, batches, layers, mlp, mse
from tests.support.unedited import exec_script

reads_values = pytest.mark.skipif(not can_read_saved_tensors(), reason="this torch hides saved tensors")


def incidents_of(make, folder, steps=6, data=None):
    """Of a guarded run, which has to end with the plain one's bits."""
    data = data or batches(steps)
    expected = make().plain(data)
    job = make()
    assert_same_bits(job.guarded(folder, data), expected)
    assert not torch.is_anomaly_enabled()
    return job.incidents


def found(incidents):
    return [(str(each.kind), each.source) for each in incidents]


def line_of(function, offset=0):
    return f"test_mistakes_in_the_computation.py:{inspect.getsourcelines(function)[1] + offset}"


def classifier():
    return layers(fc1=nn.Linear(6, 12), act=nn.Tanh(), fc2=nn.Linear(12, 4))


def classifying(loss, **options):
    return lambda: Job(classifier, loss=lambda model, batch: loss(model(batch[0]), labels(batch)), **options)


def labels(batch):
    return batch[0][:, :4].argmax(1)


def hot(y):
    return F.one_hot(y, 4).float()


def soft(y):
    return (2 * hot(y)).softmax(1)


def ctc(scores, y):
    return F.ctc_loss(scores.view(12, 2, 4), 1 + y[:4].view(2, 2) % 3, [12, 12], [2, 2])


WRONG_INPUTS = {
    "softmax twice": lambda z, y: F.cross_entropy(z.softmax(1), y),
    "through a view": lambda z, y: F.cross_entropy(z.view(2, 12, 4).softmax(-1).view(-1, 4), y),
    "with label smoothing": lambda z, y: F.cross_entropy(z.softmax(1), y, label_smoothing=0.1),
    "sigmoid, then softmax": lambda z, y: F.cross_entropy(z.sigmoid(), y),
    "sigmoid twice": lambda z, y: F.binary_cross_entropy_with_logits(z.sigmoid(), hot(y)),
    "a distribution's logits": lambda z, y: -Categorical(logits=z.softmax(1)).log_prob(y).mean(),
    "probabilities in nll_loss": lambda z, y: F.nll_loss(z.softmax(1), y),
    "logits in nll_loss": lambda z, y: F.nll_loss(z, y),
    "over the batch": lambda z, y: F.nll_loss(z.log_softmax(0), y),
    "over the batch, then masked": lambda z, y: F.nll_loss(z.log_softmax(0)[y >= 0][2:], y[2:]),
    "probabilities in kl_div": lambda z, y: F.kl_div(z.softmax(1), soft(y), reduction="batchmean"),
    "logits in kl_div": lambda z, y: F.kl_div(z, soft(y), reduction="batchmean"),
}
SOUND_INPUTS = {
    "label smoothing": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "soft targets of its own": lambda z, y: F.cross_entropy(z, z.flip(0).softmax(1)),
    "log-softmax twice": lambda z, y: F.cross_entropy(z.log_softmax(1), y),
    "distillation": lambda z, y: F.kl_div((z / 2).log_softmax(1), soft(y), reduction="batchmean"),
    "capped logits": lambda z, y: F.cross_entropy(30 * z.sigmoid(), y),
    "sharpened probabilities": lambda z, y: F.cross_entropy(z.softmax(1) / 0.05, y),
    "attention over the batch": lambda z, y: F.cross_entropy(z.softmax(0), y),
    "a mixture": lambda z, y: F.nll_loss((z.softmax(1) + (2 * z).softmax(1)).div(2).log(), y),
    "a pick for a focal loss": lambda z, y: -(-F.nll_loss(z.softmax(1), y, reduction="none")).log().mean(),
    "cross-entropy by hand": lambda z, y: z.logsumexp(1).mean() + F.nll_loss(z, y),
    "contrastive columns": lambda z, y: F.nll_loss((z @ z.T).log_softmax(0), torch.arange(len(z))),
    "some contrastive columns": lambda z, y: F.nll_loss((z @ z.T).log_softmax(0)[:5], torch.arange(5)),
    "probabilities as such": lambda z, y: -Categorical(probs=z.softmax(1)).log_prob(y).mean(),
    "sigmoid once": lambda z, y: F.binary_cross_entropy(z.sigmoid(), hot(y)),
    "ctc": lambda z, y: ctc(z.log_softmax(1), y),
}


@pytest.mark.parametrize("name", WRONG_INPUTS)
def test_a_loss_with_the_wrong_kind_of_input(tmp_path, name):
    loss = WRONG_INPUTS[name]
    assert found(incidents_of(classifying(loss), tmp_path)) == [("loss_input", line_of(loss))]


def test_logits_in_a_ctc_loss(tmp_path):
    assert found(incidents_of(classifying(ctc), tmp_path)) == [("loss_input", line_of(ctc, 1))]


def all_of(losses):
    """One loss for all, so that a single run tries them. Each gets an output of its own."""
    return lambda model, batch: sum(loss(model(batch[0]), batch) for loss in losses)


def test_losses_that_only_look_like_that(tmp_path):
    losses = [lambda z, batch, loss=loss: loss(z, labels(batch)) for loss in SOUND_INPUTS.values()]
    assert incidents_of(lambda: Job(classifier, loss=all_of(losses)), tmp_path) == []


def quantile_loss(p, t):
    errors = t - p
    return (errors.abs() * (torch.linspace(0, 1, len(p))[:, None] - (errors < 0).float()).abs()).mean()


# The prediction `p` has the shape (N, 1), and the target `t` the shape (N,).
BROADCASTS = {
    "squared": lambda p, t: ((p - t) ** 2).mean(),
    "root of the absolute": lambda p, t: 0.5 * (t - p).abs().sum(1).mean().sqrt(),
    "a column of targets": lambda p, t: (p.squeeze(1) - t[:, None]).square().mean(),
    "mse_loss": lambda p, t: F.mse_loss(p, t),
    "images": lambda p, t: F.l1_loss(p.view(6, 1, 2, 2), t.view(6, 2, 2)),
    "cross-entropy by hand": lambda p, t: -((t > 0) * F.logsigmoid(p)).mean(),
    "advantages": lambda p, t: -(F.logsigmoid(p).squeeze(1) * (t - p.detach())).mean(),
}
PAIRWISE = {
    "ranking": lambda p, t: F.relu(1 - (p - p.T) * (t[:, None] - t).sign()).mean(),
    "quantiles": quantile_loss,
    "chamfer": lambda p, t: (p - t).abs().min(1).values.mean(),
    "kernel": lambda p, t: -(-((p - t) ** 2)).exp().mean(),
    "as many targets as samples": lambda p, t: ((p - torch.outer(t, t).sin()) ** 2).mean(),
    "by request": lambda p, t: (p.squeeze(1)[:, None] - t).abs().mean(),
    "weighed pairs": lambda p, t: (p * t * torch.eye(len(t))).mean(),
    "leave-one-out baseline": lambda p, t: -(F.logsigmoid(p) * (t[:, None] - t)).mean(),
    "one weight for each row": lambda p, t: (p.expand(-1, len(t)).sin() * t[:, None]).mean(),
}


def regressing(*losses):
    return lambda: Job(mlp, loss=all_of([lambda p, batch, f=f: f(p, batch[1][:, 0]) for f in losses]))


@reads_values
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", BROADCASTS)
def test_a_prediction_that_broadcasts_against_its_target(tmp_path, name):
    loss = BROADCASTS[name]
    assert found(incidents_of(regressing(loss), tmp_path)) == [("broadcast", line_of(loss))]


def test_losses_that_take_all_pairs_on_purpose(tmp_path):
    assert incidents_of(regressing(*PAIRWISE.values()), tmp_path) == []


def test_an_energy_distance(tmp_path):
    def energy(p, t):
        return 2 * (p - t).abs().mean() - (p - p.T).abs().mean()

    assert incidents_of(regressing(energy), tmp_path) == []


def test_a_checkpointed_loss_is_not_unpacked_and_no_activation_is_kept(tmp_path):
    calls, outputs = [], []

    def error(p, t):
        calls.append(None)
        return ((p - t) ** 2).mean()

    def loss(model, batch):
        gc.collect(0)
        assert all(each() is None for each in outputs[:-1])
        hidden = model.act(model.fc1(batch[0]))
        outputs.append(weakref.ref(hidden.untyped_storage()))
        return checkpoint(error, model.fc2(hidden), batch[1][:, 0], use_reentrant=False)

    job = Job(mlp, loss=loss)
    job.guarded(tmp_path, batches(6))
    assert len(calls) == 2 * 6 and job.incidents == []


class Hiding(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.head = nn.Linear(6, 1)
        self.hidden = keep(nn.Linear(6, 6))

    def forward(self, x):
        if isinstance(self.hidden, torch.Tensor):
            return self.head(x @ self.hidden.float())
        return self.head(self.hidden[0](x))


@pytest.mark.parametrize(
    "keep", [lambda layer: [layer], lambda layer: {0: layer}, lambda layer: layer.weight.double()]
)
def test_layers_that_are_not_registered(tmp_path, keep):
    (incident,) = incidents_of(lambda: Job(lambda: Hiding(keep)), tmp_path)
    assert (incident.kind, incident.where, incident.source) == ("not_optimized", "hidden", line_of(Hiding, 4))


def test_layers_that_are_kept_out_of_the_checkpoint_on_purpose(tmp_path):
    optimizers = []

    def with_own_optimizer(layer):
        optimizers.append(torch.optim.SGD(layer.parameters(), 0.1))
        return [layer]

    ways = [lambda layer: [layer.eval()], lambda layer: [layer.requires_grad_(False)], with_own_optimizer]

    def model():
        return nn.ModuleList(map(Hiding, ways))

    def loss(models, batch):
        return sum(mse(each, batch) for each in models)

    assert incidents_of(lambda: Job(model, loss=loss), tmp_path) == []


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_layer_that_is_built_in_each_forward_pass(tmp_path, is_constant):
    class Forgetful(nn.Linear):
        def forward(self, x):
            mix = nn.Linear(6, 6, bias=False)
            if is_constant:
                nn.init.eye_(mix.weight)
            return super().forward(mix(x))

    expected = [("not_optimized", line_of(Forgetful, 2))] * (not is_constant)
    assert found(incidents_of(lambda: Job(lambda: Forgetful(6, 1)), tmp_path)) == expected


@pytest.mark.parametrize("outsider", ["forgotten", "optimized", "by hand", "in eval mode", "a whole network"])
def test_a_loss_whose_own_weights_nothing_trains(tmp_path, outsider):
    def make():
        job = Job(lambda: nn.Linear(6, 6))
        head = mlp() if outsider == "a whole network" else nn.Linear(6, 1).train(outsider != "in eval mode")
        job.loss = lambda model, batch: F.mse_loss(head(model(batch[0])), batch[1])
        if outsider == "optimized":
            job.seldom_stepped = torch.optim.SGD(head.parameters(), 0.1)
        if outsider == "by hand":
            job.after_update = lambda: [each.data.sub_(0.01 * each.grad) for each in head.parameters()]
        return job

    assert found(incidents_of(make, tmp_path)) == [("not_optimized", None)] * (outsider == "forgotten")


POSITIONS = {
    "rounded": (lambda: torch.arange(600).bfloat16(), True),
    "rounded, then widened": (lambda: torch.arange(2100).half().float(), True),
    "exact": (lambda: torch.arange(600.0), False),
    "short": (lambda: torch.arange(256).bfloat16(), False),
    "padded": (lambda: torch.arange(600.0).clamp(max=256), False),
    "timesteps": (lambda: (torch.arange(600) * 37 % 1000).bfloat16(), False),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_positions_that_their_type_cannot_tell_apart(tmp_path, name):
    positions, collide = POSITIONS[name]

    def loss(model, batch):
        with torch.no_grad():
            table = (positions()[:, None] * torch.tensor([1.0, 0.1])).cos()
        return mse(model, batch) * (2 + table.mean())

    expected = [("colliding_positions", line_of(loss, 2))] * collide
    assert found(incidents_of(lambda: Job(mlp, loss=loss), tmp_path)) == expected


class Sequences(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way = way
        self.embed = nn.Linear(1, 4)
        self.rnn = nn.GRU(4, 4, batch_first=way == "batch_first")
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        if self.way == "transposed":
            return self.head(self.rnn(self.embed(x[..., None]).transpose(0, 1))[0][-1])
        if self.way == "sequence first":
            return self.head(self.rnn(self.embed(x.T.contiguous()[..., None]))[0][-1])
        return self.head(self.rnn(self.embed(x[..., None]))[0][:, -1])


@pytest.mark.parametrize("way", ["forgotten", "batch_first", "transposed", "sequence first"])
def test_a_sequence_layer_that_runs_across_the_batch(tmp_path, way):
    expected = [("batch_axis", line_of(Sequences, 13))] * (way == "forgotten")
    assert found(incidents_of(lambda: Job(lambda: Sequences(way)), tmp_path)) == expected


@pytest.mark.parametrize(
    ("before", "after", "is_idle"), [(None, 0.1, True), (0.1, None, False), (None, float("inf"), False)]
)
def test_clipping_that_comes_too_late(tmp_path, before, after, is_idle):
    def clip(job, limit):
        return lambda: limit and nn.utils.clip_grad_norm_(job.model.parameters(), limit)

    def make():
        job = Job(mlp)
        job.before_update, job.after_update = clip(job, before), clip(job, after)
        return job

    assert found(incidents_of(make, tmp_path)) == [("idle_clipping", line_of(clip, 1))] * is_idle


def test_an_optimizer_that_clips_inside_its_step(tmp_path):
    class Clipping(torch.optim.SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            return super().step(closure)

    assert incidents_of(lambda: Job(mlp, lambda each: Clipping(each, 0.1)), tmp_path) == []


def test_a_compiled_model_that_ends_in_a_softmax_is_compiled_once(tmp_path):
    from torch._dynamo.testing import CompileCounterWithBackend

    backend = CompileCounterWithBackend("aot_eager")
    job = Job(
        lambda: layers(body=classifier(), last=nn.Softmax(1)),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), labels(batch)),
        wrap=lambda model: torch.compile(model, backend=backend, fullgraph=True),
    )
    job.guarded(tmp_path, batches(6))
    assert [each.kind for each in job.incidents] == ["loss_input"] and backend.frame_count == 1


@pytest.mark.slow
def test_an_unedited_script_hears_of_each_mistake(tmp_path):
    def script():
        model = classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches(8):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]).softmax(1), labels(batch)).backward()
            optimizer.step()
        return model.state_dict()

    ended = exec_script(script, tmp_path, plain=True)
    assert_same_bits(ended.result, ended.plain)
    lines = {str(each.kind): int(each.source.rpartition(":")[2]) for each in ended.incidents}
    first = script.__code__.co_firstlineno
    assert lines == {"idle_clipping": first + 4, "loss_input": first + 6}
