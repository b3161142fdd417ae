"""A program of row-wise steps and sinks. It is text, so a registered op can take it.

The text is JSON. Among arguments, `{"input": n}` and `{"step": n}` stand for the rows of an input
and the result of a step, and `{"dtype": name}` for a dtype. A program runs as one Job, after
another for the guides of its sinks if they have any.
"""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import generated
from ..backends.interface import Call
from ..generated.job import Job, Rows, Run, Tensors
from ..graph.edges import Edges
from ..graph.plan import Plan
from ..mask import KEEP_ALL, Mask
from ..torch_internals import autograd_in_a_kernel, is_eager, without_dispatch_modes, without_modes
from . import jobs, sinks, traced
from .rowwise import OPERATIONS
from .sinks import Part, Sink

_THRESHOLD, _STEP = 2, 4  # among the arguments of a "drop": the rows, and the fields of a Mask


class Program(NamedTuple):
    sinks: list[Sink]
    guides: list[Part]
    parts: list[Part]
    survey: Job  # finds the guides
    main: Job  # takes the inputs and the guides, and finds the parts


class _Value(int):
    pass


def _decode(found: dict[str, Any]) -> Any:
    """The inputs come last among a function's values, in reverse."""
    ((key, value),) = found.items()
    return getattr(torch, value) if key == "dtype" else _Value(value if key == "step" else ~value)


@functools.lru_cache(1024)
def _read(text: str) -> tuple[Program, tuple[int, ...]]:
    """Makes each sink's mask a step, and takes the masks' numbers out of the text. So every rate
    has the same Program."""
    kinds, steps, ends, *rest = json.loads(text)
    for _, values, mask, *_ in ends:
        if mask and mask[0] is not None:
            step, plain = ["drop", [values[0], *mask], []], values[0]
            steps += [step] * (step not in steps)
            values[:] = [{"step": steps.index(step)} if v == plain else v for v in values]
    numbers = []
    for arguments in (arguments for name, arguments, _ in steps if name == "drop"):
        for place in (_THRESHOLD, _STEP):
            numbers.append(arguments[place])
            arguments[place] = len(numbers) - 1
    unmasked = [[how, values, *typed] for how, values, _, *typed in ends]
    return _program(json.dumps([kinds, steps, unmasked, *rest])), tuple(numbers)


@functools.lru_cache(1024)
def _program(text: str) -> Program:
    kinds, steps, ends, row_bytes, autocast = json.loads(text, object_hook=_decode)
    own = [Sink(how, tuple(values), tuple(columns), dtype) for how, values, columns, dtype in ends]
    parts = list(dict.fromkeys(part for sink in own for part in sinks.parts_of(sink)))
    guides = list(dict.fromkeys(part.guide for part in parts if part.guide))

    def function(wanted: list[Part], rows: Rows, tensors: Tensors) -> Tensors:
        values = _take_steps(steps, autocast, rows, tensors[: len(kinds)])
        found = dict(zip(guides, tensors[len(kinds) :], strict=False))
        return [
            term(*[values[number] for number in numbers], *([found[guide]] if guide else []))
            for term, numbers, _, guide in wanted
        ]

    def job(wanted: list[Part], given: list[Part]) -> Job:
        inputs = (*kinds, *(guide.result.kind for guide in given))
        results = tuple(part.result for part in wanted)
        return Job(functools.partial(function, wanted), inputs, results, row_bytes)

    return Program(own, guides, parts, job(guides, []), job(parts, guides))


def _take_steps(
    steps: list[Any], autocast: torch.dtype | None, rows: Rows, inputs: Tensors
) -> list[Any]:
    values: list[Any] = [*[None] * len(steps), *reversed(inputs)]
    with torch.autocast(rows.position.device.type, autocast, autocast is not None, False):
        for place, (name, arguments, keywords) in enumerate(steps):
            given = [values[a] if type(a) is _Value else a for a in arguments]
            if name == "drop":
                for field in (_THRESHOLD, _STEP):
                    given[field] = rows.numbers[given[field]]
                values[place] = rows.drop(given[0], Mask(*given[1:]))
            else:
                values[place] = OPERATIONS[name](*given, **dict(keywords))
    return values


def _run(
    program: Program, run_job: Callable[[bool, Tensors], Any], edges: int, inputs: list[Tensor]
) -> list[Tensor]:
    """`run_job` takes whether the Job is the survey, and its inputs."""
    guides: dict[Part | None, Tensor] = {}
    if program.guides:
        found = zip(
            program.guides, run_job(True, [tensor.detach() for tensor in inputs]), strict=False
        )
        guides = {guide: sinks.as_guide(tensor, guide, edges) for guide, tensor in found}
        del found  # with the notes
    parts = dict(zip(program.parts, run_job(False, [*inputs, *guides.values()]), strict=False))
    of_sinks = [(sink, sinks.parts_of(sink)) for sink in program.sinks]
    return [
        sinks.finish(sink, [parts[part] for part in own], guides.get(own[0].guide), edges)
        for sink, own in of_sinks
    ]


def _wanted(derivatives: str) -> list[list[bool]]:
    """Each word is one differentiation, with a 1 for each tensor whose gradient is wanted."""
    return [[digit == "1" for digit in word] for word in derivatives.split()]


def _job(text: str, is_survey: bool) -> Job:
    program = _read(text)[0]
    return program.survey if is_survey else program.main


def _fake(
    text: str, is_survey: bool, derivatives: str, tensors: list[Tensor], *graph: Any
) -> list[Tensor]:
    if derivatives:
        wanted = itertools.compress(tensors, _wanted(derivatives)[-1])
        return [tensor.new_empty(tensor.shape) for tensor in wanted]
    plan, results = traced.unflatten(graph)[0].plan, _job(text, is_survey).results
    outputs = [*results, *(note for result in results for note in result.notes())]
    return [graph[0].new_empty(typed.shape(plan), dtype=typed.dtype) for typed in outputs]


def _kernel(
    text: str, is_survey: bool, derivatives: str, tensors: list[Tensor], *graph: Any
) -> list[Tensor]:
    job, (plan, _, backend) = _job(text, is_survey), traced.unflatten(graph, resolve=True)[0]
    for wanted in _wanted(derivatives):
        job = jobs.derivative_for(job, tensors[: len(wanted)], wanted)
    with autograd_in_a_kernel(), torch.no_grad():
        found = jobs.execute(job, Run(plan, backend, _read(text)[1]), tensors)
    if len(present := [t for t in found if t is not None]) == len(found):
        return present
    blanks = _fake(text, is_survey, derivatives, tensors, *graph)
    return [blank.zero_() if t is None else t for t, blank in zip(found, blanks, strict=True)]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.text, ctx.is_survey, ctx.derivatives, tensors, *ctx.graph = inputs
    job = None if ctx.derivatives else _job(ctx.text, ctx.is_survey)
    ctx.results = len(job.results if job else output)
    ctx.save_for_backward(*tensors, *(jobs.kept_of(job, output) if job else ()))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    wanted, saved = ctx.needs_input_grad[3], ctx.saved_tensors
    derivatives = f"{ctx.derivatives} {''.join(str(int(needed)) for needed in wanted)}"
    tensors = [
        *saved[: len(wanted)],
        *(t.detach() for t in saved[len(wanted) :]),
        *grads[: ctx.results],
    ]
    found = iter(_job_op(ctx.text, ctx.is_survey, derivatives, tensors, *ctx.graph))
    of_tensors = [next(found) if needed else None for needed in wanted]
    return None, None, None, of_tensors, *[None] * len(ctx.graph)


def _in_jobs(text: str, tensors: list[Tensor], *graph: Any) -> list[Tensor]:
    def run_job(is_survey: bool, inputs: Tensors) -> Tensors:
        return _job_op(text, is_survey, "", inputs, *graph)

    return _run(_read(text)[0], run_job, traced.unflatten(graph)[0].plan.positions, tensors)


_job_op = traced.define(
    f"job(str text, bool is_survey, str derivatives, Tensor[] tensors, {traced.RAW}) -> Tensor[]",
    _kernel,
    _fake,
    derivative=(_save, _backward),
)
traced.define_composite(f"program(str text, Tensor[] tensors, {traced.RAW}) -> Tensor[]", _in_jobs)


def run_program(text: str, plan: Plan, backend: str, inputs: list[Tensor]) -> list[Tensor]:
    """One result for each sink."""
    if not (is_eager(*inputs) and type(plan.edges) is Edges):
        graph = traced.flatten(Call(plan, KEEP_ALL, backend))
        return torch.ops.dropmessage.program.default(text, inputs, *graph)
    program, numbers = _read(text)

    def run_job(is_survey: bool, tensors: Tensors) -> Tensors:
        return jobs.Differentiable.apply(
            _job(text, is_survey), Run(plan, backend, numbers), *tensors
        )

    with without_modes():
        return _run(program, run_job, plan.positions, inputs)


def why_in_tiles(text: str, plan: Plan, backend: str, inputs: list[Tensor]) -> str | None:
    """Why `run_program` would take torch's tiles, or None if it runs generated kernels. A graph
    that is too small to compile for gets the answer of a larger one."""
    program, numbers = _read(text)
    given = jobs.signature(program.survey, inputs)
    guides = tuple(guide.result._replace(how="sum") for guide in program.guides)
    with without_dispatch_modes():  # as in the registered op's kernel, which also sorts the graph
        graph = traced.flatten(Call(plan, KEEP_ALL, backend))
        run = Run(traced.unflatten(graph, resolve=True)[0].plan, backend, numbers)
        return generated.why_not(program.main, run, (*given, *guides))
