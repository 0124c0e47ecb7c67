"""The process of an `isolated.Worker`: answers pickled requests until its input ends."""

import os
import pickle
import sys

from trainprobe.schema.errors import TrainprobeError
from trainprobe.workers.pool import end_with


def main() -> None:
    end_with(int(sys.argv.pop()))
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # operators may print

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    try:
        serve = pickle.load(requests)()
    except TrainprobeError as error:
        send(" ".join(str(error).split()))
        return
    send("")
    is_sound = True
    while is_sound and requests.peek(1):
        answer, is_sound = serve(pickle.load(requests))
        send(answer)


if __name__ == "__main__":
    main()
