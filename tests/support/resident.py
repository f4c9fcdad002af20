"""A client that lives in a container, and runs a model whenever the test asks."""

import json

from tests.support.subjects import dense, sample, tflite_dense

MODEL = "/srv/models/dense.tflite"

_PROGRAM = """
import json, sys, tensord
with tensord.connect(timeout=60) as runtime:
    executor = runtime.compile(sys.argv[1], device=sys.argv[2], pin_memory=True).create_executor()
    x = executor.get_input()
    for line in sys.stdin:
        x[...] = json.loads(line)
        try:
            executor.run(timeout=60)
            print(json.dumps(executor.get_output().tolist()), flush=True)
        except tensord.Error as error:
            print(json.dumps(repr(error)), flush=True)
"""


def furnish(container):
    container.write(MODEL, tflite_dense("int8", batch=1))
    container.write("/srv/resident.py", _PROGRAM)


class Resident:
    """`python` is a shell command, and may first put the client into namespaces."""

    def __init__(self, container, user, python="python3", *, model=MODEL, device="native", dtype="int8"):
        self._process = container.start(f"{python} /srv/resident.py {model} {device}", user=user)
        self._dtype = dtype
        self._runs = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=90)

    def submit(self):
        self._runs += 1
        print(json.dumps(sample(self._runs, self._dtype).tolist()), file=self._process.stdin, flush=True)

    def check_answer(self):
        line = self._process.stdout.readline()
        assert line, "the client died"
        assert json.loads(line) == dense(sample(self._runs, self._dtype)).tolist(), line

    def check_run(self):
        self.submit()
        self.check_answer()
