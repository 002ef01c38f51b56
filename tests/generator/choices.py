"""All that a program can be made of. To add an option or a choice, add it here and nowhere else.

The first option of a choice is its default, and adds nothing to the templates in `source.py`. With no fault,
every combination that `excludes` allows must be a healthy training, and must have a correct port.

These tags mean something to the templates or the oracles. The others serve only `excludes`.

long        The program needs 280 steps, as for a rise of the loss to be judged.
ranks       It runs on two ranks.
fault       It has a fault. With `bad_batch`, that is a batch which is not finite.
mistake     It has a silent mistake, of which the guard may warn.
restarts    Its first start dies, and it is started again.
apart       Its trainings share nothing, and only `job0` has the fault.
twice       Each guarded run is made twice, and must end the same.
"""

from tests.generator.option import Option

MODEL = {
    "mlp": Option(weight=4),
    "conv": Option(
        weight=2,
        tags="statistics",
        words={
            "body": "nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 4, 5), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()"
        },
    ),
    "dropout": Option(
        weight=2, words={"body": "nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1)"}
    ),
    "tied": Option(
        definitions="""
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.embedding = nn.Embedding(16, 4)
                self.decoder = nn.Linear(4, 16, bias=False)
                self.embedding.weight = self.decoder.weight

            def forward(self, x):
                tokens = 2 * torch.arange(8) + (x > 0)
                return self.decoder((self.embedding(tokens) * x[..., None]).sum(1)).tanh()
        """,
        words={"body": "Tied()"},
        tags="one_weight",
    ),
    "recurrent": Option(
        definitions="""
        class Recurrent(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.RNNCell(8, 16)
                self.hidden = torch.zeros(BATCH, 16)

            def forward(self, x):
                if not self.training:
                    return self.cell(x)
                hidden = self.cell(x, self.hidden.to(x.dtype))
                self.hidden = hidden.detach().float()
                return hidden
        """,
        words={"body": "Recurrent()"},
        excludes="ragged",
    ),
    "attention": Option(
        definitions="""
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.project = nn.Linear(2, 12)

            def forward(self, x):
                query, key, value = self.project(x.view(-1, 4, 2)).chunk(3, -1)
                return (value + F.scaled_dot_product_attention(query, key, value, is_causal=True)).flatten(1)
        """,
        words={"body": "Attention()"},
    ),
    "experts": Option(
        definitions="""
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.common = nn.Linear(8, 16)
                self.rare = nn.Linear(8, 16)

            def forward(self, x):
                if x[0, 0] > 1:
                    return (self.common(x) + 0.1 * self.rare(x)).tanh()
                return self.common(x).tanh()
        """,
        words={"body": "Experts()"},
        tags="missing_gradients",
        excludes="ranks",
    ),
    "spectral_norm": Option(
        words={"body": "nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16)), nn.Tanh()"},
        excludes="sharded",
    ),
    "pruning_hook": Option(
        weight=0.5,
        imports="from torch.nn.utils import prune",
        model='prune.l1_unstructured(body[0], "weight", 0.3)',
        excludes="copies sharded cast",
    ),
    "recomputed": Option(
        weight=0.5,
        imports="from torch.utils.checkpoint import checkpoint",
        definitions="""
        class Recomputed(nn.Sequential):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=False)
        """,
        words={"body": "Recomputed(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1))"},
        excludes="compiled",
    ),
}

FROZEN = {
    "nothing": Option(weight=14),
    "bias": Option(model="model.head.bias.requires_grad_(False)", tags="missing_gradients"),
    "mode_from_turn": Option(before_forward="body.train(step < TURN)"),
    "until_turn": Option(
        before_forward="model.head.bias.requires_grad_(step >= TURN)",
        tags="missing_gradients",
        excludes="ranks",
    ),
}

_TEACHER = {
    "setup": "teacher = copy.deepcopy(model).requires_grad_(False).eval()",
    "loss": "loss = loss + 0.1 * F.mse_loss(output, teacher(x).float())",
    "watch": "teacher",
    "tags": "copies",
    "excludes": "sharded grows",
}
TEACHER = {
    "none": Option(weight=14),
    "fixed": Option(**_TEACHER),
    "target": Option(
        **_TEACHER,
        after_update="""
        if step % 25 == 0:
            teacher.load_state_dict(model.state_dict())
        """,
    ),
    "critic": Option(
        setup="""
        critic = nn.Linear(2, 1)
        critic_optimizer = torch.optim.Adam(critic.parameters(), 0.003)
        """,
        loss="loss = loss + 0.02 * F.softplus(-critic(output)).mean()",
        after_update="""
        with torch.no_grad():
            fake = model.eval()(held_out$cast).float()
        model.train()
        critic_optimizer.zero_grad()
        (F.softplus(critic(fake)) + F.softplus(-critic(held_out @ truth))).mean().backward()
        critic_optimizer.step()
        """,
        watch="critic critic_optimizer",
        excludes="ranks",
    ),
    "polyak": Option(
        **_TEACHER,
        before_forward="""
        for target, weight in zip(teacher.parameters(), model.parameters()):
            target.data.lerp_(weight.data, 0.05)
        """,
    ),
}

PRECISION = {
    "fp32": Option(weight=10),
    "autocast": Option(
        weight=1.5, words={"output": 'with torch.autocast("cpu", torch.bfloat16):\n    output = net(x)'}
    ),
    "scaler": Option(
        weight=2,
        setup='scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=40)',
        words={
            "output": 'with torch.autocast("cpu", torch.float16):\n    output = net(x)',
            "backward": "scaler.scale(loss).backward()",
            "unscale": "scaler.unscale_($each)",
            "update": "scaler.step($each)\nscaler.update()",
        },
        watch="scaler",
        tags="scaler",
        excludes="closure sharded reads_gradients",
    ),
    "bf16_weights": Option(model="model.bfloat16()", words={"cast": ".bfloat16()"}, tags="cast"),
    "fp64_weights": Option(weight=0.5, model="model.double()", words={"cast": ".double()"}, tags="cast"),
}

OPTIMIZER = {
    "adam": Option(weight=4),
    "sgd": Option(RATE=0.03, words={"optimizer": "torch.optim.SGD($weights, RATE)"}, tags="sgd stateless"),
    "momentum": Option(
        weight=2, words={"optimizer": "torch.optim.SGD($weights, RATE, 0.9, weight_decay=1e-4)"}, tags="sgd"
    ),
    "rmsprop": Option(weight=0.5, RATE=0.003, words={"optimizer": "torch.optim.RMSprop($weights, RATE)"}),
    "fused": Option(words={"optimizer": "torch.optim.AdamW($weights, RATE, fused=True)"}, excludes="sharded"),
    "groups": Option(
        words={
            "optimizer": "torch.optim.AdamW("
            '[{"params": body.parameters()}, {"params": model.head.parameters(), "lr": RATE / 2}], '
            "RATE, foreach=True)"
        },
        excludes="grows",
    ),
    "several": Option(
        weight=1.5,
        setup="second = torch.optim.SGD(model.head.parameters(), RATE, 0.9)",
        words={"weights": "body.parameters()", "each": "optimizer second"},
        watch="second",
        tags="sgd",
        excludes="closure",
    ),
    "wrapped": Option(
        definitions="""
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, optimizer):
                self.optimizer = optimizer

            param_groups = property(lambda self: self.optimizer.param_groups)
            state = property(lambda self: self.optimizer.state)
            defaults = property(lambda self: self.optimizer.defaults)

            def step(self, closure=None):
                return self.optimizer.step(closure)

            def zero_grad(self, set_to_none=True):
                self.optimizer.zero_grad(set_to_none)

            def state_dict(self):
                return self.optimizer.state_dict()

            def load_state_dict(self, saved):
                self.optimizer.load_state_dict(saved)
        """,
        words={"optimizer": "Wrapper(torch.optim.Adam($weights, RATE))", "real": "optimizer.optimizer"},
        tags="own_optimizer",
        excludes="grows",
    ),
    "container": Option(
        definitions="""
        class Container(torch.optim.Optimizer):
            def __init__(self, weights):
                self.inner = torch.optim.AdamW(weights, RATE)
                super().__init__(weights, {"lr": RATE})

            def step(self, closure=None):
                return self.inner.step(closure)

            def state_dict(self):
                return self.inner.state_dict()

            def load_state_dict(self, saved):
                self.inner.load_state_dict(saved)
        """,
        words={"optimizer": "Container(list($weights))", "real": "optimizer.inner"},
        tags="own_optimizer",
        excludes="grows",
    ),
    "handwritten": Option(
        definitions="""
        class Lion(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {"lr": RATE})

            def step(self):
                for group in self.param_groups:
                    observe.rate(group["lr"])
                    for weight in group["params"]:
                        moment = self.state[weight].setdefault("moment", torch.zeros_like(weight))
                        moment.lerp_(weight.grad, 0.1)
                        weight.data.mul_(1 - 0.01 * group["lr"]).sub_(group["lr"] * moment.sign())
        """,
        RATE=0.004,
        words={"optimizer": "Lion($weights)"},
        tags="own_optimizer small_steps by_sign",
        excludes="closure missing_gradients sharded",
    ),
    "not_torch": Option(
        definitions="""
        class Momentum:
            def __init__(self, weights):
                self.param_groups = [{"params": list(weights), "lr": RATE}]
                self.state = {}

            def zero_grad(self, set_to_none=True):
                for weight in self.param_groups[0]["params"]:
                    weight.grad = None

            def step(self):
                for place, weight in enumerate(self.param_groups[0]["params"]):
                    if weight.grad is not None:
                        moment = self.state.setdefault(place, torch.zeros_like(weight))
                        weight.data.sub_(self.param_groups[0]["lr"] * moment.mul_(0.9).add_(weight.grad))

            def state_dict(self):
                return {"moments": self.state, "lr": self.param_groups[0]["lr"]}

            def load_state_dict(self, saved):
                self.state = copy.deepcopy(saved["moments"])
                self.param_groups[0]["lr"] = saved["lr"]
        """,
        weight=0.5,
        words={"optimizer": "Momentum($weights)"},
        tags="own_optimizer not_torch sgd",
        # A vetoed update by hand is taken back later than the oracles look.
        excludes="fault closure grows ranks",
    ),
    "lookahead": Option(
        definitions="""
        class Lookahead(torch.optim.Adam):
            def step(self, closure=None):
                loss = super().step(closure)
                for group in self.param_groups:
                    group["count"] = group.get("count", 0) + 1
                    for weight in group["params"]:
                        if group["count"] % 5 == 0 and self.state.get(weight):
                            slow = self.state[weight].setdefault("slow", weight.detach().clone())
                            weight.data.copy_(slow.lerp_(weight.data, 0.5))
                return loss
        """,
        words={"optimizer": "Lookahead($weights, RATE)"},
        tags="own_optimizer",
    ),
}

PASSES = {
    "one": Option(weight=10),
    "accumulated": Option(
        weight=2,
        ACCUMULATE=2,
        words={
            "batches": "zip(*[iter(data)] * ACCUMULATE)",
            "passes": """
            total = 0
            for part in batch:
                loss = compute_loss(part, step) / ACCUMULATE
                $backward
                total = total + loss.detach()
            loss = total
            """,
        },
    ),
    "closure": Option(
        words={
            "passes": """
            def closure():
                loss = compute_loss(batch, step)
                loss.backward()
                return loss
            """,
            "update": "loss = optimizer.step(closure)",
        },
        tags="closure",
        excludes="clips",
    ),
    "sharpness_aware": Option(
        words={
            "passes": """
            compute_loss(batch, step).backward()
            climbs = [(w, 0.002 * w.grad.sign()) for w in model.parameters() if w.grad is not None]
            for weight, climb in climbs:
                weight.data.add_(climb)
            model.zero_grad()
            loss = compute_loss(batch, step)
            loss.backward()
            for weight, climb in climbs:
                weight.data.sub_(climb)
            """
        },
        tags="reads_gradients",
        excludes="sharded",
    ),
    "two_backwards": Option(
        words={
            "passes": """
            loss = 0.01 * model.head.weight.float().square().sum()
            $backward
            loss = compute_loss(batch, step)
            $backward
            """
        },
        excludes="ranks",
    ),
    "assigned_gradients": Option(
        weight=0.5,
        words={
            "passes": """
            loss = compute_loss(batch, step)
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            for weight, gradient in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True)):
                weight.grad = None if gradient is None else gradient.contiguous()
            """
        },
        tags="reads_gradients",
        excludes="ranks",
    ),
    "own_nan_check": Option(
        words={"update": "if loss.isfinite():\n    $each.step()"},
        tags="reads_gradients",
        excludes="ranks statistics",
    ),
    "adversarial_input": Option(
        weight=0.5,
        words={
            "passes": """
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(compute_loss((x, batch[1]), step), x)
            loss = compute_loss((batch[0] + 0.02 * slope.sign(), batch[1]), step)
            $backward
            """
        },
        excludes="ranks",
    ),
}

ZEROING = {
    "first": Option(weight=5),
    "last": Option(words={"zero_before": ""}, after_update="model.zero_grad()"),
    "in_place": Option(words={"zero_before": "$each.zero_grad(set_to_none=False)"}),
}

CLIPPING = {
    "none": Option(weight=7),
    "norm": Option(
        weight=2, before_update="$unscale\nnn.utils.clip_grad_norm_(model.parameters(), 1.0)", tags="clips"
    ),
    "raises": Option(
        weight=0.5,
        before_update="$unscale\nnn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)",
        tags="clips",
        excludes="fault scaler",
    ),
    "hook": Option(
        model="model.head.weight.register_hook(lambda grad: grad.clamp(-1, 1))",
        excludes="sharded",
    ),
    "value": Option(
        before_update="$unscale\nnn.utils.clip_grad_value_(model.parameters(), 0.5)",
        tags="clips",
        excludes="sharded",
    ),
}


def _scheduler(call: str, **parts: str) -> Option:
    parts = parts or {"after_update": "scheduler.step()"}
    return Option(
        setup=f"scheduler = torch.optim.lr_scheduler.{call}",
        watch="scheduler",
        excludes="grows not_torch",
        **parts,
    )


SCHEDULE = {
    "constant": Option(weight=7),
    "cosine": _scheduler("CosineAnnealingLR($real, 2 * STEPS)"),
    "warm_up": _scheduler("LambdaLR($real, lambda count: min(1, (count + 1) / 20))"),
    "restarts": _scheduler("CosineAnnealingWarmRestarts($real, TURN)"),
    "each_epoch": _scheduler("ExponentialLR($real, 0.9)", epoch_end="scheduler.step()"),
    "plateau": _scheduler(
        "ReduceLROnPlateau($real, factor=0.5, patience=2)", epoch_end="scheduler.step(evaluate(model))"
    ),
    "assigned": Option(
        before_forward="""
        for group in $real.param_groups:
            group["lr"] = RATE / math.sqrt(1 + step / 50)
        """
    ),
    "multiplied": Option(
        after_update="""
        if step % 25 == 24:
            for group in $real.param_groups:
                group["lr"] *= 0.9
        """
    ),
}

_TWO_RANKS = {
    "start": """
    RANK = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=RANK, world_size=2)
    """,
    "last": "torch.distributed.destroy_process_group()",
}
_OWN_LOSS = {"rank": "RANK", "returned": '{"loss": loss, "own": loss}', "reported": 'done.metrics["own"]'}
LAYOUT = {
    "one_process": Option(weight=45),
    "compiled": Option(
        words={"net": 'torch.compile(model, backend="aot_eager")'}, tags="compiled", weight=0.7
    ),
    "ddp": Option(
        **_TWO_RANKS, words=_OWN_LOSS | {"net": "nn.parallel.DistributedDataParallel(model)"}, tags="ranks"
    ),
    "fsdp2": Option(
        **_TWO_RANKS,
        weight=0.7,
        imports="from torch.distributed.device_mesh import init_device_mesh\n"
        "from torch.distributed.fsdp import fully_shard",
        words=_OWN_LOSS
        | {"net": 'fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)'},
        tags="ranks sharded",
    ),
}

SCOPE = {
    "module": Option(),
    "function": Option(around_all="def main():", last="main()"),
}

DATA = {
    "list": Option(weight=4),
    "loader": Option(weight=3, words={"data": "DataLoader(TensorDataset(xs, ys), BATCH, shuffle=True)"}),
    "own_generator": Option(
        data="order = torch.Generator().manual_seed(1)",
        words={"data": "DataLoader(TensorDataset(xs, ys), BATCH, shuffle=True, generator=order)"},
        compare="order",
    ),
    "workers": Option(
        weight=0.3,
        words={"data": "DataLoader(TensorDataset(xs, ys), BATCH, shuffle=True, num_workers=1)"},
        excludes="long restarts",
    ),
    "split": Option(
        data="""
        both = TensorDataset(torch.cat([xs, xs[:50] / 2]), torch.cat([ys, ys[:50] / 2]))
        part, _ = torch.utils.data.random_split(both, [ROWS, 50])
        """,
        words={"data": "DataLoader(part, BATCH)"},
    ),
    "augmented": Option(
        definitions="""
        class Augmented(TensorDataset):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x * random.uniform(0.95, 1.05) + 0.01 * np.random.randn(), y
        """,
        words={"data": "DataLoader(Augmented(xs, ys), BATCH, shuffle=True)"},
    ),
    "shuffled_in_place": Option(
        definitions="""
        class Buckets:
            def __init__(self):
                self.batches = [rows.tolist() for rows in torch.arange(ROWS).split(BATCH)]

            def __len__(self):
                return len(self.batches)

            def __iter__(self):
                random.shuffle(self.batches)
                return iter(self.batches)
        """,
        words={"data": "DataLoader(TensorDataset(xs, ys), batch_sampler=Buckets())"},
        tags="forgets",
    ),
    "stream": Option(
        EPOCH="STEPS",
        words={"data": "(batch for batch in zip(xs.split(BATCH), ys.split(BATCH)))"},
        tags="one_pass forgets used_up",
    ),
    "queue": Option(
        EPOCH="STEPS",
        definitions="""
        class Consumer(IterableDataset):
            def __init__(self, queue):
                self.queue = queue

            def __iter__(self):
                while self.queue:
                    yield self.queue.popleft()
        """,
        data="queue = collections.deque(zip(xs.split(BATCH), ys.split(BATCH)))",
        words={"data": "DataLoader(Consumer(queue), batch_size=None)"},
        tags="one_pass forgets used_up",
    ),
    "sampled": Option(
        definitions="""
        class Sampled:
            def __init__(self, xs, ys):
                self.xs = xs
                self.ys = ys

            def __iter__(self):
                for _ in range(EPOCH * ACCUMULATE):
                    rows = torch.randint(ROWS, (BATCH,))
                    yield self.xs[rows], self.ys[rows]
        """,
        words={"data": "Sampled(xs, ys)"},
        tags="forgets",
    ),
    "stateful": Option(
        definitions="""
        class Reader:
            def __init__(self, batches):
                self.batches = batches
                self.position = 0

            def __iter__(self):
                while self.position < len(self.batches):
                    self.position += 1
                    yield self.batches[self.position - 1]
                self.position = 0

            def state_dict(self):
                return {"position": self.position}

            def load_state_dict(self, saved):
                self.position = saved["position"]
        """,
        words={"data": "Reader(list(zip(xs.split(BATCH), ys.split(BATCH))))"},
    ),
    "reused_buffer": Option(
        weight=0.5,
        definitions="""
        class Staged:
            def __init__(self, xs, ys):
                self.batches = list(zip(xs.split(BATCH), ys.split(BATCH)))
                self.slots = [(torch.empty(BATCH, 8), torch.empty(BATCH, 2)) for _ in range(ACCUMULATE)]

            def __iter__(self):
                for (x, y), (x_slot, y_slot) in zip(self.batches, itertools.cycle(self.slots)):
                    yield x_slot.copy_(x), y_slot.copy_(y)
        """,
        words={"data": "Staged(xs, ys)"},
        excludes="ragged",
    ),
}

EPOCHS = {
    "of_20_steps": Option(weight=4),
    "one": Option(weight=3, EPOCH="STEPS", tags="one_pass"),
    "ragged": Option(SPARE=11, tags="ragged"),
}

LOSS = {
    "falling": Option(weight=8),
    "flat": Option(rows="ys = torch.randn(ROWS, 2, generator=source)"),
    "classes": Option(words={"criterion": "F.cross_entropy(output, (8 * y).softmax(1))"}),
    "negative": Option(weight=0.5, loss="loss = loss - 3"),
    "noisy": Option(batch="y = y + 0.3 * torch.randn(()).mul(0.6).exp() * torch.randn_like(y)", tags="long"),
    "rising": Option(
        weight=1.5,
        loss="loss = loss + min(1, max(0, step - TURN) / 80) * (output - 2).square().mean()",
        tags="long",
    ),
    "second_term": Option(
        loss="loss = loss + 100 * (step >= TURN) * (output - 1).square().mean()",
        tags="long",
        excludes="sgd small_steps",
    ),
    "task_change": Option(batch="y = y if step < TURN else 0.7 * torch.randn_like(y) - y", tags="long"),
    "noisier_source": Option(
        EPOCH="STEPS",
        rows="late = ys[TURN * ACCUMULATE * BATCH :]\nlate += torch.randn(late.shape, generator=source)",
        tags="long one_pass",
    ),
    "alternating": Option(
        weight=0.5, loss="loss = loss * (3 if step // 40 % 2 else 1)", tags="long", excludes="sgd"
    ),
}

_SIDE_BRANCH = """
class SideBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        {}
        return x + 0.001 * side.reshape(x.shape)
"""


def _side_branch(line: str, excludes: str = "") -> Option:
    return Option(
        definitions=_SIDE_BRANCH.format(line),
        model="body.append(SideBranch())",
        tags="long statistics",
        excludes=f"grows {excludes}",
    )


# Each shows a sign of damage by design, so that the guard races a lower rate on a healthy run.
SIGN = {
    "none": Option(weight=14),
    "idle_units": _side_branch("side = F.relu(x - 0.1 * (self.calls - 5).clamp(min=0).to(x.dtype))"),
    "sharp_attention": _side_branch(
        "rows = x.detach().view(-1, 1, 4, 4)\n        "
        "side = F.scaled_dot_product_attention(rows * (self.calls**3 / 8).to(x.dtype), rows, rows)",
        excludes="scaler",  # its logits pass the range of fp16
    ),
    "early_rise": Option(loss="loss = loss + 0.2 * min(step, 8)", tags="long"),
}

DRAWS = {
    "none": Option(weight=10),
    "mixup": Option(
        batch="share = np.random.beta(1, 8)\nx = x.lerp(x.flip(0), share)\ny = y.lerp(y.flip(0), share)"
    ),
    "own_generator": Option(
        setup="noise = torch.Generator().manual_seed(3)",
        batch="x = x + 0.05 * torch.randn(x.shape, generator=noise)",
        watch="noise",
    ),
    "unwatched_generator": Option(
        weight=0.5,
        setup="noise = np.random.default_rng(3)",
        batch="x = x * noise.uniform(0.95, 1.05)",
        compare="noise",
        excludes="fault restarts",
    ),
    "in_body": Option(body="if step % 7 == 0:\n    print(torch.rand(()).item(), random.random())"),
}

_MASKS = 'state["masks"] = [w.abs() >= w.abs().float().quantile({}) for w in matrices(model)]'
_MATRICES = """
def matrices(model):
    return [weight for weight in model.parameters() if weight.dim() > 1]
"""
_APPLY_MASKS = """
for weight, mask in zip(matrices(model), state["masks"]):
    weight.data.mul_(mask)
"""

ROUTINE_WRITE = {
    "none": Option(weight=14),
    "clamp": Option(write="for weight in model.parameters():\n    weight.data.clamp_(-0.5, 0.5)"),
    "decay": Option(
        write="with torch.no_grad():\n    for weight in model.parameters():\n        weight.mul_(0.999)"
    ),
    "max_norm": Option(
        write="model.head.weight.data = model.head.weight.data.renorm(2, 0, 1.0)", excludes="sharded"
    ),
    "noise": Option(
        write="if step % 8 == 0:\n    model.head.weight.data.add_(0.003 * torch.randn(2, 16))",
        excludes="ranks",
    ),
    "gradual_pruning": Option(
        definitions=_MATRICES,
        state='state.setdefault("masks", [])',
        write="if step in range(TURN, TURN + 101, 20):\n    "
        + _MASKS.format("0.5 + 0.004 * (step - TURN)")
        + _APPLY_MASKS,
        tags="long masks",
        excludes="sharded",
    ),
}

_RESET = """
for module in model.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
"""


def _at_turn(code: str, *, tags: str = "", **parts: str) -> Option:
    lines = ["if step == TURN:", *code.strip().splitlines(), "$wrote"]
    return Option(write="\n    ".join(lines), tags=f"long {tags}", **parts)


SINGLE_WRITE = {
    "none": Option(weight=16),
    "reset": _at_turn(_RESET, excludes="ranks"),
    "new_head": _at_turn("model.head.weight.data.normal_(0, 0.5)", excludes="ranks"),
    "shrink": _at_turn(
        "for weight in model.parameters():\n    weight.data = 0.3 * weight.data", excludes="ranks"
    ),
    "pruning": _at_turn(
        _MASKS.format(0.85) + _APPLY_MASKS,
        definitions=_MATRICES,
        state='state.setdefault("masks", [])',
        before_update="""
        for weight, mask in zip(matrices(model), state["masks"]):
            if weight.grad is not None:
                weight.grad.mul_(mask)
        """,
        # An old moment keeps its sign under a masked gradient, so such an update drives pruned weights away.
        excludes="sharded masks closure by_sign",
    ),
    "earlier_weights": _at_turn(
        'model.load_state_dict(state["early"], strict=False)',
        state='state.setdefault("early", {})',
        after_update='if step == 5:\n    state["early"] = copy.deepcopy(model.state_dict())',
        excludes="sharded",
    ),
    "freeze": _at_turn("body[0].requires_grad_(False)", tags="missing_gradients", excludes="ranks restarts"),
    "cleared_moments": _at_turn("$real.state.clear()", excludes="stateless"),
    "new_layer": Option(
        epoch_end="""
        if epoch >= TURN // EPOCH and len(optimizer.param_groups) == 1:
            body.append(nn.Linear(16, 16)$cast)
            optimizer.add_param_group({"params": list(body[-1].parameters())})
            observe.wrote(model)
        """,
        tags="long grows",
        excludes="one_pass ranks restarts masks new_optimizer",
    ),
    "new_group": Option(
        setup='optimizer.param_groups[0]["params"].pop()',
        before_forward="model.zero_grad()",
        epoch_end="""
        if epoch >= TURN // EPOCH and len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": [list($weights)[-1]], "lr": RATE / 2})
        """,
        tags="grows",
        excludes="one_pass restarts one_weight",
    ),
}

WRITES_IN = {
    "step": Option(),
    "body": Option(words={"in_step": "", "in_body": "{write}"}),
}

_DICT_AVERAGE = """
for key, weight in model.named_parameters():
    {0}[key] = {0}[key].lerp(weight.detach(), 0.05)
"""
_CLONES = "{key: weight.detach().clone() for key, weight in model.named_parameters()}"
AVERAGE = {
    "none": Option(weight=10),
    "module": Option(
        setup="average = torch.optim.swa_utils.AveragedModel(model)",
        after_update="average.update_parameters(model)",
        watch="average",
        tags="copies",
        excludes="sharded grows",
    ),
    "wrapper": Option(
        definitions="""
        class WithAverage(nn.Module):
            def __init__(self, model):
                super().__init__()
                self.online = model
                self.average = copy.deepcopy(model).requires_grad_(False)
                self.register_buffer("count", torch.tensor(0))

            def update(self):
                self.count += 1
                if self.count % 10 == 0:
                    for mean, weight in zip(self.average.parameters(), self.online.parameters()):
                        mean.lerp_(weight.detach(), 0.3)
        """,
        setup="average = WithAverage(model)",
        after_update="average.update()",
        watch="average",
        tags="copies",
        excludes="sharded grows",
    ),
    "dict": Option(
        state=f'state.setdefault("average", {_CLONES})',
        after_update=_DICT_AVERAGE.format('state["average"]'),
        excludes="sharded grows",
    ),
    "unwatched_dict": Option(
        setup=f"average = {_CLONES}",
        after_update=_DICT_AVERAGE.format("average"),
        compare="average",
        excludes="sharded grows fault restarts",
    ),
    "swapped_in": Option(
        weight=1.5,
        setup="average = [weight.detach().clone() for weight in model.parameters()]",
        body="""
        for mean, weight in zip(average, model.parameters()):
            mean.lerp_(weight.detach(), 0.02)
        if step % 15 == 14:
            live = [weight.detach().clone() for weight in model.parameters()]
            for weight, mean in zip(model.parameters(), average):
                weight.data.copy_(mean)
            print("average", evaluate(model))
            for weight, kept in zip(model.parameters(), live):
                weight.data.copy_(kept)
        """,
        compare="average",
        excludes="sharded grows restarts",
    ),
}

BOOKKEEPING = {
    "none": Option(weight=8),
    "counter": Option(state='state.setdefault("calls", 0)', after_update='state["calls"] += 1'),
    "unwatched_history": Option(
        setup="history = []",
        after_update="history.append(loss.item())",
        compare="history",
        excludes="fault restarts",
    ),
    "progress_line": Option(weight=3, imports="import sys", after_update="print(step, file=sys.stderr)"),
    "evaluation": Option(weight=2, body='if step % 15 == 14:\n    print("held out", evaluate(model))'),
    "gradient_norm": Option(
        body="""
        if step % 10 == 5 and model.head.weight.grad is not None:
            print("gradient", model.head.weight.grad.norm().item())
        """,
        excludes="sharded",
    ),
    "second_model": Option(
        setup="probe = nn.Linear(8, 2)\nprobe_optimizer = torch.optim.SGD(probe.parameters(), 0.05)",
        after_update="""
        if step % 5 == 4:
            probe_optimizer.zero_grad()
            F.mse_loss(probe(held_out), held_out @ truth).backward()
            probe_optimizer.step()
        """,
        watch="probe probe_optimizer",
        excludes="ranks fault",
    ),
}

_BEST = {
    "state": 'state.setdefault("best", math.inf)',
    "body": """
    if step % 10 == 9 and (error := evaluate(model)) < state["best"]:
        state["best"] = error
        torch.save(model.state_dict(), f"{name}-best.pt")
    """,
}
SAVING = {
    "none": Option(weight=6),
    "last": Option(
        body='if step % 20 == 19:\n    torch.save(model.state_dict(), f"{name}.pt")', excludes="ranks"
    ),
    "rotated": Option(
        body="""
        if step % 20 == 19:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "draft.pt")
            os.replace("draft.pt", f"{name}-{step // 20 % 2}.pt")
        """,
        excludes="ranks",
    ),
    "open_file": Option(
        body="""
        if step % 20 == 19:
            with open(f"{name}.pt", "wb") as file:
                torch.save(model.state_dict(), file)
        """,
        excludes="ranks",
    ),
    "buffer": Option(
        weight=0.5,
        imports="import io",
        body="""
        if step % 20 == 19:
            torch.save(model.state_dict(), buffer := io.BytesIO())
            with open(f"{name}.pt", "wb") as file:
                file.write(buffer.getvalue())
        """,
        excludes="ranks",
    ),
    "two_formats": Option(
        weight=0.5,
        imports="import safetensors.torch",
        body="""
        if step % 20 == 19:
            weights = {key: value.detach().clone().contiguous() for key, value in model.named_parameters()}
            safetensors.torch.save_file(weights, f"{name}.safetensors")
            torch.save(optimizer.state_dict(), f"{name}-optimizer.pt")
        """,
        excludes="ranks",
    ),
    "step_folders": Option(
        weight=0.5,
        imports="import shutil",
        body="""
        if step % 20 == 19:
            os.makedirs(f"{name}-step{step}", exist_ok=True)
            torch.save(model.state_dict(), f"{name}-step{step}/model.pt")
            with open(f"{name}-latest", "w") as file:
                file.write(f"{name}-step{step}")
            shutil.rmtree(f"{name}-step{step - 40}", ignore_errors=True)
        """,
        excludes="ranks",
    ),
    "best": Option(**_BEST, excludes="ranks"),
    "best_reloaded": Option(
        **_BEST,
        after_loop="""
        if state["best"] < math.inf:
            model.load_state_dict(torch.load(f"{name}-best.pt"), strict=False)
            observe.wrote(model)
        """,
        # After a restart the file would be from a later stage than the one that loads it.
        excludes="ranks restarts",
    ),
    "log": Option(
        body='with open("log.csv", "a") as file:\n    print(name, step, f"{loss:.4f}", sep=",", file=file)',
        excludes="ranks restarts",
    ),
}


def _restart(signal: str, step: str) -> Option:
    """The plain script resumes from a file of its own, and its port leaves that to the guard."""
    return Option(
        own_resume="""
        if os.path.exists(resume_file := f"{name}-{$rank}.resume"):
            saved = torch.load(resume_file)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            state.update(saved["state"])
            step = saved["step"]
        """,
        own_save="""
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(saved | {"state": state.copy()}, resume_file)
        """,
        after_body=f'if step == {step}:\n    observe.die_once("{signal}")',
        words={"config": '{"checkpoint": {"every": 15}}'},
        tags="restarts",
        excludes="forgets sharded",
    )


_RESUME_THE_NEWEST = """
if found := glob.glob(f"{name}-{$rank}-*.resume"):
    saved = torch.load(max(found, key=os.path.getmtime))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    state.update(saved["state"])
    step = saved["step"]
"""
_SAVE_AND_KEEP_TWO = """
saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
torch.save(saved | {"state": state.copy()}, f"{name}-{$rank}-{step:05}.resume")
for old in sorted(glob.glob(f"{name}-{$rank}-*.resume"))[:-2]:
    os.remove(old)
"""
START = {
    "fresh": Option(weight=16),
    "killed": _restart("SIGKILL", "STEPS - 13"),
    "killed_at_turn": _restart("SIGKILL", "TURN + 1"),
    "killed_late": _restart("SIGKILL", "EPOCH * ($all_epochs) - 9"),
    "killed_resumes_newest": Option(
        imports="import glob",
        own_resume=_RESUME_THE_NEWEST,
        own_save=_SAVE_AND_KEEP_TWO,
        after_body='if step == STEPS - 13:\n    observe.die_once("SIGKILL")',
        words={"config": '{"checkpoint": {"every": 15}}'},
        tags="restarts",
        excludes="forgets sharded",
    ),
    "preempted": _restart("SIGTERM", "STEPS - 24"),
    "torch_recipe": Option(
        imports="from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict",
        setup="""
        weights, moments = get_state_dict(model, optimizer)
        weights = {key: value * 0.5 if "head" in key else value for key, value in weights.items()}
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        observe.wrote(model)
        """,
        excludes="own_optimizer grows missing_gradients new_optimizer",
    ),
}

_NOTING_FAILURE = """
@contextlib.contextmanager
def noting_failure():
    try:
        yield
    except Exception as error:
        print("the trial failed:", type(error).__name__)
"""
_STAGES = {"last_epoch": "(stage + 1) * STEPS // EPOCH", "all_epochs": "2 * STEPS // EPOCH"}
TRAININGS = {
    "one": Option(weight=14),
    "stages": Option(
        around_loop="for stage in range(2):",
        after_loop='torch.save(model.state_dict(), f"stage{stage}.pt")',
        words=_STAGES,
        excludes="used_up ranks",
    ),
    "folds_by_reset": Option(
        around_loop="for stage in range(2):",
        before_loop=_RESET + "observe.wrote(model)",
        words=_STAGES,
        tags="long",
        excludes="used_up ranks restarts",
    ),
    "new_optimizer": Option(
        around_optimizer="for trial in range(2):",
        words={"name": 'f"job{trial}"'},
        tags="new_optimizer",
        excludes="restarts",
    ),
    "sweep": Option(
        weight=1.5,
        definitions=_NOTING_FAILURE,
        around_model="for trial in range(2):\nwith noting_failure():",
        words={"name": 'f"job{trial}"', "seed": "trial", "faulty": "trial == 0 and "},
        tags="apart",
        excludes="ranks compiled",
    ),
}


def _bad_rows(assignment: str, tags: str = "bad_batch", **parts: object) -> Option:
    code = f"if $faulty(first := FAULT_AT % EPOCH * ACCUMULATE * BATCH) < ROWS:\n    {assignment}"
    return Option(rows=code, tags=f"fault {tags}", **parts)


def _high_rate(factor: int, since: str, weight: float) -> Option:
    code = f"""
    if $faulty(step >= {since}):
        for group in $real.param_groups:
            group["lr"] = {factor} * RATE
    """
    if since == "0":  # the run halts, so a kill that is set for a later step would fall elsewhere
        return Option(before_forward=code, tags="fault", excludes="restarts", weight=weight)
    return Option(before_forward=code, tags="fault long", weight=weight)


_WEARING_RATE = """
class Sharpening(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        rows = x.detach().view(-1, 1, 4, 4)
        keys = torch.eye(4, dtype=x.dtype).expand_as(rows)
        side = F.scaled_dot_product_attention(keys * self.calls.clamp(max=8) ** 2 / 2, keys, rows)
        return x + 0.001 * side.reshape(x.shape)

def scale_rate(factor, sound=RATE):
    global RATE
    RATE = factor * sound
"""


def _wearing_rate(turn: int) -> Option:
    """The rate is too high from the start, and the loss falls all the same. A sign then starts a race.

    Under `guard exec` the race is on recordings of steps 10 to 61, and the run takes over from its winner.
    """
    return Option(
        definitions=_WEARING_RATE,
        model="body.append(Sharpening())\nscale_rate(25 * observe.rate_factor() if $faulty(True) else 1)",
        STEPS=160,
        TURN=turn,
        tags="fault statistics",
    )


FAULT = {
    "none": Option(weight=9),
    "nan_input": _bad_rows("xs[first, 3] = math.nan", weight=2),
    "inf_target": _bad_rows("ys[first, 0] = math.inf"),
    "nan_shard": _bad_rows(
        "xs[first : first + 7 * ACCUMULATE * BATCH] = math.nan",
        "bad_batch one_pass",
        EPOCH="STEPS",
        weight=0.7,
    ),
    "outlier": _bad_rows("ys[first] = 1e4", "one_pass", EPOCH="STEPS", weight=0.7),
    "high_rate": _high_rate(25, "FAULT_AT", weight=1),
    "huge_rate": _high_rate(100, "FAULT_AT", weight=2.5),
    "hopeless_rate": _high_rate(10**6, "0", weight=0.8),
    "wearing_rate": _wearing_rate(turn=90),
    "wearing_rate_turn_in_race": _wearing_rate(turn=40),
    "wearing_rate_turn_before_race": _wearing_rate(turn=6),
}

FAULT_AT = {
    "after_turn": Option(weight=6),
    "first_step": Option(FAULT_AT=0),
    "right_after_turn": Option(FAULT_AT="TURN + 2"),
    "before_turn": Option(FAULT_AT="TURN - 8"),
    "last_step": Option(weight=0.5, FAULT_AT="STEPS - 1"),
}

RUNS = {
    "once": Option(weight=6),
    "twice": Option(tags="twice", excludes="restarts"),
}

PRELUDE = {
    "none": Option(weight=10),
    "dry_run": Option(
        before_loop="""
        F.mse_loss(net(held_out[:BATCH]$cast).float(), held_out[:BATCH] @ truth).backward()
        net.zero_grad()
        """,
        excludes="ranks restarts",
    ),
    "counts_flops": Option(
        setup="""
        with torch.device("meta"):
            nn.Linear(8, 2)(torch.empty(4, 8)).sum().backward()
        """
    ),
}

MODE = {
    "repair": Option(weight=12),
    "observe": Option(words={"config": '{"mode": "observe"}'}, tags="observes", excludes="restarts"),
}

# Where two options fill one slot, their text comes in this order.
# Each mistake is harmless enough to leave the training healthy. The other options only look like one.
MISTAKE = {
    "none": Option(weight=10),
    "softmax_twice": Option(
        weight=0.5,
        loss="loss = loss + 0.01 * F.cross_entropy(output.softmax(1), y.argmax(1))",
        tags="mistake",
    ),
    "broadcast": Option(
        weight=0.5, loss="loss = loss + 0.001 * (output[:, :1] - y[:, 0]).square().mean()", tags="mistake"
    ),
    "late_clipping": Option(
        weight=0.5,
        after_update="nn.utils.clip_grad_norm_(model.parameters(), 10.0)",
        tags="mistake",
        excludes="sharded",
    ),
    "distillation": Option(
        weight=0.5,
        loss='loss = loss + 0.01 * F.kl_div(output.log_softmax(1), y.softmax(1), reduction="batchmean")',
    ),
    "ranking": Option(
        weight=0.5,
        loss="loss = loss + 0.01 * F.relu((output[:, :1] - output[:, 0]) * (y[:, 0] - y[:, :1])).mean()",
    ),
}

CHOICES = {
    "model": MODEL,
    "frozen": FROZEN,
    "precision": PRECISION,
    "optimizer": OPTIMIZER,
    "teacher": TEACHER,
    "passes": PASSES,
    "zeroing": ZEROING,
    "clipping": CLIPPING,
    "scope": SCOPE,
    "layout": LAYOUT,
    "data": DATA,
    "epochs": EPOCHS,
    "loss": LOSS,
    "sign": SIGN,
    "mistake": MISTAKE,
    "draws": DRAWS,
    "routine_write": ROUTINE_WRITE,
    "single_write": SINGLE_WRITE,
    "writes_in": WRITES_IN,
    "schedule": SCHEDULE,
    "average": AVERAGE,
    "bookkeeping": BOOKKEEPING,
    "saving": SAVING,
    "prelude": PRELUDE,
    "start": START,
    "trainings": TRAININGS,
    "fault": FAULT,
    "fault_at": FAULT_AT,
    "mode": MODE,
    "runs": RUNS,
}
