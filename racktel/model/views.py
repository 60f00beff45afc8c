"""Message classes that see only some fields of another message, so that C does the sifting."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
ONE_OF = "choice"


def view(root: str, **messages: dict[int, str]) -> Any:
    """The class of `root`. A field is "name type"; `*type` repeats, `|type` is one of a choice.

    A zero that was sent is written again, and repeated numbers are written packed.
    """
    file = descriptor_pb2.FileDescriptorProto(name="view.proto", syntax="proto2")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, text in fields.items():
            name, marked = text.split()
            kind, is_repeated = marked.lstrip("*|"), marked.startswith("*")
            label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
                if is_repeated and kind != "bytes":
                    field.options.packed = True
            if marked.startswith("|"):
                if not message.oneof_decl:
                    message.oneof_decl.add(name=ONE_OF)
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root))
