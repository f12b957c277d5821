// Stands in for XLA: it calls a handler with records that the compiler lays out from jaxlib's own header.
// Whatever a handler must not depend on is filled with a pattern.

#include <string.h>

#include "xla/ffi/api/c_api.h"

#define FRESH(type, name) \
  type name;              \
  memset(&name, 0x5A, sizeof name)

static void *the_stream;
static int the_ordinal, context;
char message[1024];

static XLA_FFI_Error *fail(const char *text) {
  strncpy(message, text, sizeof message - 1);
  return (XLA_FFI_Error *)message;
}

static XLA_FFI_Error *create_error(XLA_FFI_Error_Create_Args *args) {
  int is_right = args->struct_size >= XLA_FFI_Error_Create_Args_STRUCT_SIZE && !args->extension_start &&
                 args->errc == XLA_FFI_Error_Code_FAILED_PRECONDITION;
  return fail(is_right ? args->message : "wrong record");
}

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
  if (args->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE || (void *)args->ctx != &context) return fail("wrong record");
  args->stream = the_stream;
  return the_stream ? NULL : fail("no stream");
}

static XLA_FFI_Error *get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args *args) {
  if (args->struct_size < XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE || (void *)args->ctx != &context) return fail("wrong record");
  args->device_ordinal = the_ordinal;
  return NULL;
}

// Writes the version, whether this header accepts it, and whether the handler may be captured in a CUDA graph.
int ask_metadata(XLA_FFI_Handler *handler, int *answers) {
  FRESH(XLA_FFI_Metadata, metadata);
  FRESH(XLA_FFI_Metadata_Extension, extension);
  FRESH(XLA_FFI_CallFrame, frame);
  extension.extension_base.type = XLA_FFI_Extension_Metadata;
  extension.metadata = &metadata;
  frame.extension_start = &extension.extension_base;
  if (handler(&frame)) return 1;
  answers[0] = metadata.api_version.struct_size == XLA_FFI_Api_Version_STRUCT_SIZE;
  answers[1] = metadata.api_version.major_version == XLA_FFI_API_MAJOR &&
               metadata.api_version.minor_version <= XLA_FFI_API_MINOR;
  answers[2] = metadata.traits == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
  return 0;
}

// Returns 1 if the handler gave an error, which is then in `message`.
int execute(XLA_FFI_Handler *handler, int64_t key, const char *text, int ordinal, void *stream, void **addresses) {
  FRESH(XLA_FFI_Api, api);
  FRESH(XLA_FFI_CallFrame, frame);
  api.XLA_FFI_Error_Create = create_error;
  api.XLA_FFI_Stream_Get = get_stream;
  api.XLA_FFI_DeviceOrdinal_Get = get_ordinal;
  the_stream = stream, the_ordinal = ordinal;

  XLA_FFI_Buffer buffers[4];
  void *pointers[4];
  memset(buffers, 0x5A, sizeof buffers);
  for (int index = 0; index < 4; index++) buffers[index].data = addresses[index], pointers[index] = &buffers[index];
  XLA_FFI_Scalar scalar = {XLA_FFI_DataType_S64, &key};
  XLA_FFI_ByteSpan span = {text, strlen(text)};
  XLA_FFI_AttrType kinds[] = {XLA_FFI_AttrType_SCALAR, XLA_FFI_AttrType_STRING};
  void *values[] = {&scalar, &span};

  frame.extension_start = NULL, frame.api = &api, frame.ctx = (void *)&context;
  frame.args.size = frame.rets.size = frame.attrs.size = 2;
  frame.args.args = pointers, frame.rets.rets = pointers + 2;
  frame.attrs.types = kinds, frame.attrs.attrs = values;
  return handler(&frame) != NULL;
}
