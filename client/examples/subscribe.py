"""Print the results and the events of one of the daemon's cameras: python subscribe.py CAMERA"""

import asyncio
import sys

import tensord


async def print_results(results: tensord.Subscription[tensord.Result]) -> None:
    async for result in results:
        frame = result.frame
        found = "".join(f" {each.label} #{each.track} {each.box}" for each in result.detections())
        picture = f"{frame.width}x{frame.height} begins with {frame.array.flat[0]}"
        print(f"frame {result.sequence} of {picture}:{found}", flush=True)


async def print_events(events: tensord.Subscription[tensord.Event]) -> None:
    async for event in events:
        found, nbytes = event.detection, len(event.jpeg or b"")
        details = f" #{found.track}, with a JPEG of {nbytes} bytes" if found else ""
        print(f"event {event.kind}{details}", flush=True)


async def main(camera: str) -> None:
    with tensord.connect() as runtime:
        await asyncio.gather(print_results(runtime.subscribe(camera)), print_events(runtime.events(camera)))


asyncio.run(main(sys.argv[1]))
