"""The coordinator on one core under thousands of simulated ranks, beside a bare grpc.aio echo.

A host has eight ranks. As in a real job of that size, its first rank has a connection and carries the others'
heartbeats. Both servers get the same messages at the same pace: all join at once, send steady heartbeats,
and then each connection reports an incident at once. Decisions are timed from another process than the
agents', so that their queue is not counted as the server's.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import grpc
import psutil
from rich.console import Console
from rich.table import Table

from guard.coordinator import core, server
from guard.coordinator.history import load_history
from guard.coordinator.journal import Journal
from guard.records import Activity, Evidence, Fault, Incident, Kind, Overrides, Pulse, StepReport, Worker
from guard.runs.run_folder import RunRecord
from guard.wire import codec, methods
from guard.wire.messages import DecideRequest, RegisterRequest, RelayedHeartbeat, SyncRequest

CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
CORES = sorted(os.sched_getaffinity(0))
PATIENCE = 120
RANKS_PER_HOST = 8


def agent(number, ranks):
    (run, rank), host = divmod(number, ranks), number // RANKS_PER_HOST
    names = {
        "run": f"run{run}",
        "run_id": "id",
        "job": f"job{run}",
        "host": f"node{host}",
    }
    return Worker(**names, attempt=0, rank=rank, world_size=ranks, pid=1)


def connections(options):
    """The ranks that each speaks for, its own first."""
    workers = [agent(number, options.ranks) for number in range(options.agents)]
    shared = {}
    for worker in workers:
        shared.setdefault((worker.run, worker.rank if options.direct else worker.host), []).append(worker)
    return list(shared.values())


async def serve_coordinator(pipe, dir):
    async with server.Server(Journal(Path(dir)), server.ServerOptions()) as running:
        pipe.send(running.address)
        await asyncio.Event().wait()


async def serve_echo(pipe, _dir):
    async def echo(data, _context):
        return data

    routes = dict.fromkeys(["Register", "Sync", "Decide"], grpc.unary_unary_rpc_method_handler(echo))
    handlers = [grpc.method_handlers_generic_handler(methods.SERVICE, routes)]
    running = grpc.aio.server(handlers=handlers, options=server.GRPC_OPTIONS)
    port = running.add_insecure_port("127.0.0.1:0")
    await running.start()
    pipe.send(f"127.0.0.1:{port}")
    await asyncio.Event().wait()


def heartbeat(workers, beat, incidents=()):
    """Rank 0's also carries ten steps."""
    worker, *carried = workers
    steps = range(10 * beat, 10 * beat + 10) if worker.rank == 0 else ()
    pulse = Pulse(
        step=10 * beat, activity=Activity.STEPPING, seconds=0.05, steps_done=10 * beat, own_seconds=0.1
    )
    request = SyncRequest(
        worker=worker,
        pulse=pulse,
        steps=tuple(StepReport(step, 0, time.time(), 0.1, 0.001, 2.0, 1.0, 1e-3) for step in steps),
        incidents=incidents,
        relayed=tuple(RelayedHeartbeat(worker=each, pulse=pulse) for each in carried),
    )
    return codec.encode(request)


async def keep_beating(workers, sync, pause):
    await asyncio.sleep(random.uniform(0, pause))
    for beat in range(1, 10_000):
        await sync(heartbeat(workers, beat), timeout=PATIENCE)
        await asyncio.sleep(pause * random.uniform(0.75, 1))


async def join(worker, channel, first_heartbeat, registered):
    """As at a job's start: rank 0 claims the run's name, and then all connect and send a heartbeat."""
    if worker.rank == 0:
        request = RegisterRequest(worker=worker, config_json="{}", record=RunRecord(run_id="id"))
        register = channel.unary_unary(methods.REGISTER.path)
        await register(codec.encode(request), timeout=PATIENCE, wait_for_ready=True)
        registered.set()
    await registered.wait()
    sync = channel.unary_unary(methods.SYNC.path)
    await sync(first_heartbeat, timeout=PATIENCE, wait_for_ready=True)
    return sync


async def swarm(pipe, address, options):
    """Tells the pipe when all begin to join, how long they took, when the storm begins, and its length."""
    pause = options.heartbeat or core.heartbeat_pause(options.agents)
    groups, registered = connections(options), defaultdict(asyncio.Event)
    joins = [
        join(
            workers[0],
            grpc.aio.insecure_channel(address, CHANNEL_OPTIONS),
            heartbeat(workers, 0),
            registered[workers[0].run],
        )
        for workers in groups
    ]
    pipe.send("joining")
    began = time.perf_counter()
    stubs = list(zip(groups, await asyncio.gather(*joins), strict=True))
    joined = time.perf_counter() - began
    tasks = [
        asyncio.create_task(keep_beating(workers, sync, max(1.0, pause) if workers[0].rank else 1.0))
        for workers, sync in stubs
    ]
    bad_batch = {"step": 1, "kind": Kind.NON_FINITE, "message": "the input holds NaN", "actions": ("skip",)}
    storm = [(sync, heartbeat(workers, 0, (Incident(**bad_batch),))) for workers, sync in stubs]
    pipe.send(joined)
    await asyncio.sleep(options.seconds)
    pipe.send("storm")
    began = time.perf_counter()
    await asyncio.gather(*(sync(data, timeout=PATIENCE) for sync, data in storm))
    pipe.send(time.perf_counter() - began)
    await asyncio.gather(*tasks)


def on_core(core_number, main, *arguments):
    os.sched_setaffinity(0, {core_number})
    asyncio.run(main(*arguments))


def start(core_number, main, *arguments):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=on_core, args=(core_number, main, theirs, *arguments), daemon=True
    )
    process.start()
    theirs.close()  # so that its death ends a wait for its news
    return process, ours


def time_decisions(decide, ranks, until):
    """Milliseconds for each, at up to 50 a second, until the swarm has news."""
    times = []
    while len(times) < 2 or not until.poll(0.02):
        incident = Incident(step=100, kind=Kind.DIVERGENCE, message="the loss diverged")
        fault = Fault(incident=incident, evidence=Evidence(onset=80, unstable=True))
        data = codec.encode(DecideRequest(worker=agent(0, ranks), fault=fault, overrides=Overrides()))
        began = time.perf_counter()
        decide(data, timeout=PATIENCE)
        times.append(1000 * (time.perf_counter() - began))
    return times


def p99(times):
    return statistics.quantiles(times, n=100, method="inclusive")[98]


def measure(serve, dir, options):
    host, news = start(CORES[0], serve, dir)
    address = news.recv()
    agents, news = start(CORES[-1], swarm, address, options)
    usage = psutil.Process(host.pid)
    try:
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            decide = channel.unary_unary(methods.DECIDE.path)
            news.recv()
            idle = sum(usage.cpu_times()[:2])
            joined = news.recv()
            joining = sum(usage.cpu_times()[:2]) - idle
            usage.cpu_percent()
            steady = time_decisions(decide, options.ranks, news)
            busy = usage.cpu_percent()
            news.recv()
            stormy = time_decisions(decide, options.ranks, news)
        status = Path(f"/proc/{host.pid}/status").read_text()
        return {
            "all join at once: time to answer all (s)": joined,
            "all join at once: the server's CPU time (s)": joining,
            "decision, median (ms)": statistics.median(steady),
            "decision, p99 (ms)": p99(steady),
            "share of the core (%)": busy,
            "all report at once: time to answer all (s)": news.recv(),
            "all report at once: slowest decision (ms)": max(stormy),
            "peak memory (MB)": int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6,
        }
    finally:
        for process in (agents, host):
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=4096, help="ranks in all")
    parser.add_argument("--ranks", type=int, default=128, help="of each run")
    parser.add_argument("--seconds", type=float, default=25, help="of steady heartbeats")
    parser.add_argument("--heartbeat", type=float, help="seconds, in place of what the coordinator asks for")
    parser.add_argument("--direct", action="store_true", help="a connection for each rank, as in small jobs")
    options = parser.parse_args()
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    os.sched_setaffinity(0, {CORES[-1]})
    with tempfile.TemporaryDirectory() as dir:
        ours, echo = (measure(serve, Path(dir), options) for serve in (serve_coordinator, serve_echo))
        names = {agent(number, options.ranks).run for number in range(options.agents)}
        histories = [load_history(dir, name, incidents_only=True, ask_coordinator=False) for name in names]
    kept = sum(incident.kind is Kind.NON_FINITE for history in histories for incident in history.incidents)
    table = Table(
        f"{options.agents} ranks in {len(names)} runs", "coordinator", "bare echo", "ratio", box=None
    )
    for name, value in ours.items():
        table.add_row(name, f"{value:.2f}", f"{echo[name]:.2f}", f"{value / echo[name]:.2f}")
    table.add_row("incidents in the journal after kill -9", f"{kept} of {len(connections(options))}")
    Console().print(table)


if __name__ == "__main__":
    main()
