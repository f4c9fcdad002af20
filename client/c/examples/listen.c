// Say when speech begins and ends, and when a wake word is heard, in 16 kHz mono on standard input.
//
//   cc listen.c $(pkg-config --cflags --libs tensord) -o listen
//   arecord -q -t raw -f S16_LE -r 16000 -c 1 |
//       ./listen silero_vad.onnx melspectrogram.tflite embedding_model.tflite hey_jarvis_v0.1.tflite
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensord.h>

// In samples. Each window is its step and some of what came before.
enum { RATE = 16000, HOP = 256, VOICE_STEP = 512, VOICE_WINDOW = 576, WAKE_STEP = 1280, WAKE_WINDOW = 1760 };
// Until then the wake word's history is not yet all sound.
enum { SETTLING = 26 * WAKE_STEP };

static void check(tensord_status status) {
  if (status == TENSORD_OK) return;
  fprintf(stderr, "%s: %s\n", tensord_status_name(status), tensord_last_error());
  exit(1);
}

static tensord_executor *start(tensord_runtime *runtime, const char *path,
                               const tensord_compile_options *options) {
  tensord_executor_options urgent = {sizeof urgent, .priority = TENSORD_PRIORITY_HIGH, .burst = true};
  tensord_model *model;
  tensord_executor *executor;
  check(tensord_compile_file(runtime, path, options, &model));
  check(tensord_create_executor(model, &urgent, &executor));
  tensord_model_close(model);
  return executor;
}

static tensord_tensor input(tensord_executor *executor, size_t index) {
  tensord_tensor tensor;
  check(tensord_executor_get_input(executor, index, &tensor));
  return tensor;
}

static tensord_tensor run(tensord_executor *executor) {
  tensord_tensor output;
  check(tensord_executor_run(executor, 60000));
  check(tensord_executor_get_output(executor, 0, &output));
  return output;
}

// Drops the oldest bytes of a history, and returns where as many new ones go.
static float *make_room(tensord_tensor history, size_t nbytes) {
  char *start = history.data;
  memmove(start, start + nbytes, history.nbytes - nbytes);
  return (float *)(start + history.nbytes - nbytes);
}

static float wake_score(const float *samples, tensord_executor *spectrum, tensord_executor *embedding,
                        tensord_executor *word) {
  check(tensord_executor_set_input(spectrum, 0, samples, WAKE_WINDOW * sizeof *samples,
                                   &(tensord_shape){2, {1, WAKE_WINDOW}}));
  tensord_tensor bands = run(spectrum);
  float *scaled = make_room(input(embedding, 0), bands.nbytes);
  for (size_t i = 0; i < bands.nbytes / sizeof *scaled; i++) scaled[i] = ((float *)bands.data)[i] / 10 + 2;
  tensord_tensor features = run(embedding);
  memcpy(make_room(input(word, 0), features.nbytes), features.data, features.nbytes);
  return *(float *)run(word).data;
}

int main(int argc, char **argv) {
  if (argc != 5) {
    fprintf(stderr, "usage: %s VOICE_MODEL SPECTRUM_MODEL EMBEDDING_MODEL WORD_MODEL\n", argv[0]);
    return 2;
  }
  tensord_runtime *runtime;
  check(tensord_connect(NULL, &runtime));
  tensord_compile_options streaming = {
      .struct_size = sizeof streaming,
      .shape_count = 1,
      .shapes = &(tensord_input_shape){"input", {2, {1, VOICE_WINDOW}}},
      .state_count = 1,
      .state = &(tensord_state_pair){.output = "stateN", .input = "state"},
  };
  tensord_executor *voice = start(runtime, argv[1], &streaming), *spectrum = start(runtime, argv[2], NULL);
  tensord_executor *embedding = start(runtime, argv[3], NULL), *word = start(runtime, argv[4], NULL);
  size_t sound, rate;
  check(tensord_find_input(tensord_executor_get_signature(voice), "input", &sound));
  check(tensord_find_input(tensord_executor_get_signature(voice), "sr", &rate));
  *(int64_t *)input(voice, rate).data = RATE;

  static float samples[WAKE_WINDOW];
  int16_t hop[HOP];
  bool speaking = false, awake = false;
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (uint64_t heard = HOP; fread(hop, sizeof hop, 1, stdin) == 1; heard += HOP) {
    tensord_tensor history = {.data = samples, .nbytes = sizeof samples};
    float *newest = make_room(history, HOP * sizeof *samples);
    for (size_t i = 0; i < HOP; i++) newest[i] = hop[i];
    if (heard % VOICE_STEP == 0) {
      float *window = input(voice, sound).data;
      for (size_t i = 0; i < VOICE_WINDOW; i++) window[i] = samples[WAKE_WINDOW - VOICE_WINDOW + i] / 32768;
      if (speaking != (*(float *)run(voice).data > (speaking ? 0.35 : 0.5))) {
        speaking = !speaking;
        printf("%.3f %s\n", (double)heard / RATE, speaking ? "speech" : "silence");
      }
    }
    if (heard % WAKE_STEP == 0) {
      bool was_awake = awake;
      awake = wake_score(samples, spectrum, embedding, word) > 0.5 && heard >= SETTLING;
      if (awake && !was_awake) printf("%.3f wake word\n", (double)heard / RATE);
    }
  }

  tensord_executor_close(word);
  tensord_executor_close(embedding);
  tensord_executor_close(spectrum);
  tensord_executor_close(voice);
  tensord_runtime_close(runtime);
  return 0;
}
