// The keys of OH_NNCompilation_AddExtensionConfig. The daemon checks the ranges.

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "compile/compilation.h"

static OH_NN_ReturnCode parse_number(const Setting *setting, unsigned least, uint32_t *number) {
  char *end;
  unsigned long value = strtoul(setting->value, &end, 10);
  if (end == setting->value || *end || value < least || value > 256) {
    return INVALID("the extension config %s must be a number from %u to 256, as text, not \"%s\"",
                   setting->name, least, setting->value);
  }
  *number = (uint32_t)value;
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode parse_flag(const Setting *setting, bool *flag) {
  *flag = !strcasecmp(setting->value, "true");
  if (!*flag && strcasecmp(setting->value, "false")) {
    return INVALID("the extension config %s must be \"true\" or \"false\", not \"%s\"", setting->name,
                   setting->value);
  }
  return OH_NN_SUCCESS;
}

static OH_NN_ReturnCode apply(const Setting *setting, tensord_compile_options *options) {
  const char *name = setting->name;
  if (!strcmp(name, "batch_size")) {
    return parse_number(setting, 1, &options->batch_size);
  }
  if (!strcmp(name, "num_workers")) {
    return parse_number(setting, 1, &options->num_workers);
  }
  if (!strcmp(name, "threads")) {
    return parse_number(setting, 1, &options->threads);
  }
  if (!strcmp(name, "pin_memory")) {
    return parse_flag(setting, &options->pin_memory);
  }
  if (!strcmp(name, "mixed_precision")) {
    return parse_flag(setting, &options->mixed_precision);
  }
  if (!strcmp(name, "compile_mode")) {
    options->compile_mode = setting->value;
    return OH_NN_SUCCESS;
  }
  if (!strcmp(name, "optimization_level")) {
    if (strlen(setting->value) != 1 || !strchr("0123", *setting->value)) {
      return INVALID("the extension config %s must be \"0\" to \"3\", not \"%s\"", name, setting->value);
    }
    options->optimization_level = (uint8_t)(*setting->value - '0');
    options->has_optimization_level = true;
    return OH_NN_SUCCESS;
  }
  return INVALID(
      "there is no extension config \"%s\"; there are batch_size, num_workers, threads, pin_memory, "
      "mixed_precision, compile_mode and optimization_level",
      name);
}

OH_NN_ReturnCode apply_settings(const Setting *settings, tensord_compile_options *options) {
  for (; settings; settings = settings->next) {
    TRY(apply(settings, options));
  }
  return OH_NN_SUCCESS;
}
