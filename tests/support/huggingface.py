import torch
import transformers

from tests.support.trainers import BATCH, Crash, Samples, network


class Regressor(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.layers = network(linear)

    def forward(self, x, labels):
        guess = self.layers(x)
        return {"loss": torch.nn.functional.mse_loss(guess, labels), "logits": guess}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Diary(transformers.TrainerCallback):
    def __init__(self, crash_at=None):
        self.events, self.logs, self.crash_at = [], [], crash_at

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, {key: value for key, value in logs.items() if is_stable(key)}))

    def on_step_end(self, args, state, control, **_):
        self.events.append(("on_step_end", state.global_step, state.epoch))
        if state.global_step == self.crash_at:
            raise Crash


def _note(event):
    return lambda self, args, state, control, **_: self.events.append((event, state.global_step, state.epoch))


_EVENTS = "train_begin epoch_begin step_begin substep_end evaluate save epoch_end train_end"
for _event in _EVENTS.split():
    setattr(Diary, f"on_{_event}", _note(_event))


def is_stable(key):
    return not key.endswith(("runtime", "per_second"))


def history(trainer):
    return [
        {key: value for key, value in entry.items() if is_stable(key)} for entry in trainer.state.log_history
    ]


def make_trainer(folder, data=None, *, kind=transformers.Trainer, callbacks=(), schedule=None, **arguments):
    defaults = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "logging_steps": 5,
        "save_strategy": "no",
        "max_grad_norm": 0.0 if schedule else 1.0,
    }
    model, optimizers = Regressor(linear=schedule is not None), (None, None)
    if schedule is not None:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        optimizers = (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule))
    trainer = kind(
        model,
        transformers.TrainingArguments(
            str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **(defaults | arguments)
        ),
        train_dataset=Samples() if data is None else data,
        eval_dataset=Samples(size=16),
        callbacks=list(callbacks),
        optimizers=optimizers,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
