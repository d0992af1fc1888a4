"""The fields of a request. Those for sampling are read by `tokensampler.settings`."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from tokensampler.server.schema import sillytavern
from tokensampler.settings import SettingError, Settings
from tokensampler.settings.dialects import SERVER
from tokensampler.settings.values import whole

FieldError: TypeAlias = SettingError
_F = TypeVar("_F", bound="SamplingFields")


def _encodable(text: str) -> str:
    text.encode()  # JSON lets half a surrogate pair in, and no tokenizer takes one
    return text


Text: TypeAlias = Annotated[str, AfterValidator(_encodable)]
Id: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 24)]


def field(allowed: str, **limits: Any) -> Any:
    """An optional field. `allowed` describes it in an error and on the OpenAPI page."""
    return Field(None, description=allowed, **limits)


def flag() -> Any:
    return field("true or false")


class SamplingFields(BaseModel):
    """A JSON object's sampling settings, and the fields that a subclass declares.

    Null is as good as absent, and unknown fields are ignored.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    SPELLINGS: ClassVar[dict[str, str]] = {}  # other names of the fields
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = dict(SERVER.unsupported)

    _spelled: dict[str, str] = {}
    _settings: Settings = Settings()

    @classmethod
    def read(cls: type[_F], body: Mapping[str, object]) -> _F:
        """The checked fields. FieldError names the first at fault, as the body spells it."""
        body = sillytavern.translated(body)
        values: dict[str, object] = {}
        spelled: dict[str, str] = {}
        known = cls.model_fields
        for spelling, value in body.items():
            name = cls.SPELLINGS.get(spelling, spelling)
            if value is None:
                continue
            if name in cls.UNSUPPORTED and value not in cls.UNSUPPORTED[name]:
                raise FieldError(spelling, "is not supported by this server: leave it out")
            if name not in known:
                continue
            if isinstance(value, float):
                value = whole(value)
            if name in values and values[name] != value:
                raise FieldError(spelling, f"is another name for {spelled[name]}, but they differ")
            values[name], spelled[name] = value, spelling
        try:
            fields = cls.model_validate(values)
        except ValidationError as error:
            name = str(error.errors(include_input=False)[0]["loc"][0])
            given = reprlib.repr(values[name]) if name in values else "missing"
            problem = f"must be {known[name].description}, but is {given}"
            raise FieldError(spelled.get(name, name), problem) from None
        fields._settings = Settings.read({n: body[n] for n in SERVER.names if n in body}, SERVER)
        fields._spelled = spelled | fields._settings.spelled
        fields.check()
        return fields

    def check(self) -> None:
        """Refuse what the type of no single field rules out."""

    def error(self, name: str, problem: str) -> FieldError:
        return FieldError(self._spelled.get(name, name), problem)

    @contextlib.contextmanager
    def blaming(
        self, name: str, kinds: tuple[type[Exception], ...] = (TypeError, ValueError)
    ) -> Iterator[None]:
        """Report an error of these kinds inside as a fault of the field."""
        try:
            yield
        except FieldError:
            raise
        except kinds as error:
            raise self.error(name, f"cannot be used: {error!s:.1000}") from error

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def min_tokens(self) -> int:
        return self._settings.get("min_tokens") or 0

    def with_defaults(self: _F, defaults: "SamplingFields") -> _F:
        absent = defaults.model_fields_set - self.model_fields_set
        fields = self.model_copy(update={name: getattr(defaults, name) for name in absent})
        fields._settings = self._settings.over(defaults._settings)
        return fields
