"""Say when speech begins and ends, and when a wake word is heard, in 16 kHz mono on standard input.

arecord -q -t raw -f S16_LE -r 16000 -c 1 |
    python listen.py silero_vad.onnx melspectrogram.tflite embedding_model.tflite hey_jarvis_v0.1.tflite
"""

import sys

import numpy as np

import tensord

RATE, HOP = 16000, 256
VOICE_STEP, VOICE_WINDOW = 512, 576
WAKE_STEP, WAKE_WINDOW = 1280, 1760
"""In samples. Each window is its step and some of what came before."""
SETTLING = 26 * WAKE_STEP
"""Until then the wake word's history is not yet all sound."""


def shift_in(history, new):
    """Drop the oldest values of an input, and append these."""
    values, new = history.reshape(-1), new.reshape(-1)
    values[: -new.size] = values[new.size :]
    values[-new.size :] = new


def main(voice_path, spectrum_path, embedding_path, word_path):
    with tensord.connect() as runtime:

        def start(path, **options):
            return runtime.compile(path, **options).create_executor(priority="high", burst=True)

        voice = start(voice_path, shapes={"input": (1, VOICE_WINDOW)}, state={"stateN": "state"})
        voice.set_input("sr", RATE)
        spectrum, embedding, word = start(spectrum_path), start(embedding_path), start(word_path)

        samples = np.zeros((1, WAKE_WINDOW), np.float32)
        heard, speaking, awake = 0, False, False
        while len(data := sys.stdin.buffer.read(2 * HOP)) == 2 * HOP:
            shift_in(samples, np.frombuffer(data, "<i2"))
            heard += HOP
            if heard % VOICE_STEP == 0:
                voice.get_input("input")[...] = samples[:, -VOICE_WINDOW:] / 32768
                voice.run()
                if speaking != (voice.get_output().item() > (0.35 if speaking else 0.5)):
                    speaking = not speaking
                    print(f"{heard / RATE:.3f} {'speech' if speaking else 'silence'}", flush=True)
            if heard % WAKE_STEP == 0:
                spectrum.set_input(0, samples)
                spectrum.run()
                shift_in(embedding.get_input(), spectrum.get_output() / 10 + 2)
                embedding.run()
                shift_in(word.get_input(), embedding.get_output())
                word.run()
                was_awake, awake = awake, heard >= SETTLING and word.get_output().item() > 0.5
                if awake and not was_awake:
                    print(f"{heard / RATE:.3f} wake word", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
