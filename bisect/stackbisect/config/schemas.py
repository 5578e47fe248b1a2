"""`python -m stackbisect.config.schemas DIR` writes the JSON Schemas of matrix and project files.

The tables, keys and plain types come from the models. `schema_keys.py` adds what they cannot say.
"""

import json
import sys
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from stackbisect.config.matrix import WholeFile
from stackbisect.config.project import Project
from stackbisect.config.schema_keys import TEXT, describe, shared_shapes

FILES: dict[str, type[BaseModel]] = {"matrix": WholeFile, "project": Project}
_DRAFT = "http://json-schema.org/draft-07/schema#"  # The newest that every TOML editor reads.


class _ForToml(GenerateJsonSchema):
    def __init__(self) -> None:
        super().__init__(ref_template="#/definitions/{model}")
        self.models: dict[str, type[BaseModel]] = {}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        table = super().model_schema(schema)
        table.pop("title", None)
        table.pop("description", None)  # Docstrings are for those who read the code.
        self.models[schema["cls"].__name__] = schema["cls"]
        return table | {"additionalProperties": False}

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        inner, default = self.generate_inner(schema["schema"]), schema.get("default")
        return inner | {"default": default} if isinstance(default, int | float) else inner

    def function_plain_schema(
        self, schema: core_schema.PlainValidatorFunctionSchema
    ) -> JsonSchemaValue:
        return {}

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        return dict(TEXT) if inner == {"type": "string"} else inner

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema_text(name: str) -> str:
    generator = _ForToml()
    schema = describe(FILES[name], generator.generate(FILES[name].__pydantic_core_schema__))
    models, made = generator.models, schema.pop("$defs")
    definitions = {key: describe(models[key], it) for key, it in made.items() if key in models}
    used = json.dumps([schema, definitions])
    definitions |= {key: it for key, it in made.items() if key not in models and f'/{key}"' in used}
    definitions |= shared_shapes() if name == "matrix" else {}
    head = {"$schema": _DRAFT, "title": f"A {name} file of stackbisect"}
    return json.dumps(head | schema | {"definitions": definitions}, indent=1) + "\n"


if __name__ == "__main__":
    for file in FILES:
        Path(*sys.argv[1:], f"{file}.schema.json").write_text(schema_text(file))
