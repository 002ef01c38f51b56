import contextlib
import dataclasses
import math
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from guard.config import GuardConfig, PruningConfig
from guard.errors import UsageError
from guard.policy import decide
from guard.records import Command, Evidence, Overrides
from guard.wire import codec, coordinator_pb2, limits, methods
from guard.wire.messages import DecideRequest, SyncRequest
from tests.support.coordinators import checkpoint, divergence, incident, pulse, step_report, worker

METHODS = [value for value in vars(methods).values() if isinstance(value, methods.Method)]


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return typing.get_type_hints(kind)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return {}


def records_in(annotation):
    if typing.get_origin(annotation) is typing.Annotated:
        annotation = typing.get_args(annotation)[0]
    if fields_of(annotation):
        yield annotation
    for part in (*fields_of(annotation).values(), *typing.get_args(annotation)):
        yield from records_in(part)


RECORDS = {kind for method in METHODS for end in (method.request, method.reply) for kind in records_in(end)}


def test_the_service_and_its_messages_are_those_of_the_proto_file():
    [service] = coordinator_pb2.DESCRIPTOR.services_by_name.values()
    assert service.full_name == methods.SERVICE
    assert {(each.name, each.input_type.name, each.output_type.name) for each in service.methods} == {
        (each.name, each.request.__name__, each.reply.__name__) for each in METHODS
    }
    assert set(coordinator_pb2.DESCRIPTOR.message_types_by_name) == {kind.__name__ for kind in RECORDS}


@pytest.mark.parametrize("kind", sorted(RECORDS, key=str), ids=lambda kind: kind.__name__)
def test_a_record_and_its_message_have_the_same_fields(kind):
    on_the_wire = getattr(coordinator_pb2, kind.__name__).DESCRIPTOR.fields_by_name
    assert set(on_the_wire) == set(fields_of(kind)), "edit protos/ and run protos/generate.py"
    for name, annotation in fields_of(kind).items():
        field = on_the_wire[name]
        if field.message_type:
            assert field.message_type.name == next(records_in(annotation)).__name__
        else:
            assert field.has_presence == (type(None) in typing.get_args(annotation)), name


def test_nested_records_come_back_equal():
    fault = divergence().replace(command=Command(verb="set", pruning=PruningConfig(include=("a*",))))
    overrides = decide(divergence(), Overrides(skipped=(0, 3)), GuardConfig()).overrides
    request = DecideRequest(worker=worker(), fault=fault, overrides=overrides)
    assert codec.decode(DecideRequest, codec.encode(request)) == request


@pytest.mark.parametrize("earliest", [None, 0, 7])
def test_none_and_zero_stay_apart(earliest):
    evidence = Evidence(onset=0, earliest_restore=earliest)
    assert codec.decode(Evidence, codec.encode(evidence)) == evidence


@given(st.floats(), st.text(max_size=50), st.none() | st.integers(0, 2**40))
def test_any_number_and_text_survive(number, text, rank):
    sent = SyncRequest(
        worker=worker(),
        pulse=pulse(stack=text),
        steps=(step_report(1, loss=number),),
        incidents=(incident(message=text, rank=rank),),
        checkpoints=(checkpoint(1, reason=text),),
    )
    received = codec.decode(SyncRequest, codec.encode(sent))
    assert received.replace(steps=()) == sent.replace(steps=())
    assert received.steps[0].loss == number or math.isnan(number)


def test_a_long_or_broken_text_is_mended_and_keeps_both_ends():
    sent = incident().replace(message="start\udcff" + "x" * 10**6 + "end")
    message = codec.decode(type(sent), codec.encode(sent)).message
    assert message.startswith("start?") and message.endswith("end") and len(message) <= limits.TEXT_CHARS


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_decode_or_raise_a_usage_error(data):
    raw = bytearray(codec.encode(SyncRequest(worker=worker(pid=1), pulse=pulse(), incidents=(incident(),))))
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(UsageError):
        assert isinstance(
            codec.decode(SyncRequest, bytes(raw[: data.draw(st.integers(0, 200))])), SyncRequest
        )
