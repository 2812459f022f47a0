"""Turning a refusal into the reject that the store keeps."""

from hashlib import sha256

from babylon_rl.ingestion.refusals import SETTING_BEHIND, RecordError
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import IngestSettings
from babylon_rl.store.rejects import NewReject

_MAX_REASON_CHARS = 1000


def digest_of_rules(settings: IngestSettings) -> str:
    """Return a digest of the ingest settings. When it changes, what they kept out is retried."""
    return sha256(settings.model_dump_json().encode()).hexdigest()[:16]


def as_reject(source: str, position: str, refusal: RecordError, rules: str) -> NewReject:
    """Describe a refused record. The caller adds whatever it has of the record itself."""
    setting = SETTING_BEHIND.get(refusal.code)
    return NewReject(
        source=source,
        position=position,
        code=refusal.code.value,
        reason=storable(refusal.reason[:_MAX_REASON_CHARS]),
        setting=setting,
        rules=rules if setting else None,
    )
