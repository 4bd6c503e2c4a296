"""Does for the `tensorweir` command what needs a framework; cli/python.h is the other side.

A request is a JSON object with a `task`, the `source`, the command's `options` as pairs, and for
some tasks an empty `folder` to write in, which the command removes.

    plan       answers with the report, from the model's classes
    describe   answers with a `source` that has the same headers, and the `files` that its own
               files stand for
    restate    answers with a `source` and `adapters` that are local and in safetensors, and
               marks them as `restated`
    merge      answers with a `source` that has the `adapters` merged, and with none

A failure answers with its `error` and the command's exit `status`.
"""

import json
import os
from typing import Any

from tensorweir._command import merge, plan, restate
from tensorweir._command.request import Request
from tensorweir._errors import ArgumentError, BudgetError, Error

_TASKS = {
    "plan": plan.plan,
    "describe": restate.describe,
    "restate": restate.restate,
    "merge": merge.merge,
}


def answer(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return _TASKS[fields["task"]](Request(fields))
    except Error as error:
        status = (
            3 if isinstance(error, BudgetError) else 2 if isinstance(error, ArgumentError) else 1
        )
        return {"error": str(error), "status": status}
    except Exception as error:
        cause = " ".join(str(error).split())
        return {"error": f"{fields['source']}: {type(error).__name__}: {cause:.600}", "status": 1}


def serve(request: str, descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with open(descriptor, "w") as command:
        json.dump(answer(json.loads(request)), command)
