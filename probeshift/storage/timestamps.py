"""RFC 3161 timestamps on a plan's digest. The timestamped message is the digest's text."""

import hashlib
import urllib.request
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from asn1crypto import parser
from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from probeshift.errors import InputError

_TIMEOUT_SECONDS = 30
_MAX_RESPONSE_BYTES = 2**20
# Child indices in a TimeStampResp.
_STATUS_INFO_PATH, _SIGNED_DATA_PATH = (0,), (1, 1, 0)
_GRANTED, _GRANTED_WITH_MODIFICATIONS = b"\x02\x01\x00", b"\x02\x01\x01"
_SET_TAGS = (
    0x31,
    0xA0,
    0xA1,
)  # The digest algorithms and signers, the certificates, and the revocation lists.

SignatureStatus = Literal["trusted", "incomplete chain", "untrusted"]


def _edit_children(element: bytes, path: Sequence[int], edit: Callable[[list[bytes]], list[bytes]]) -> bytes:
    """Apply `edit` to the children of the ASN.1 element at the child indices `path` of `element`."""
    tag_class, method, tag, _, content, _ = parser.parse(element)
    children = []
    while content:
        size = parser.peek(content)
        children.append(content[:size])
        content = content[size:]
    if not path:
        children = edit(children)
    elif path[0] < len(children):
        children[path[0]] = _edit_children(children[path[0]], path[1:], edit)
    else:
        raise ValueError("it contains no timestamp")
    return bytes(parser.emit(tag_class, method, tag, b"".join(children)))


def _normalize_status(fields: list[bytes]) -> list[bytes]:
    if fields[:1] not in ([_GRANTED], [_GRANTED_WITH_MODIFICATIONS]):
        raise ValueError("the request was not granted")
    return [_GRANTED]


def _sort_sets(fields: list[bytes]) -> list[bytes]:
    return [_edit_children(field, (), sorted) if field[0] in _SET_TAGS else field for field in fields]


def _decode_response(response_bytes: bytes) -> TimeStampResponse:
    """Decode after normalizing two unsigned parts, since the library accepts only `granted` and sorted sets."""
    granted = _edit_children(response_bytes, _STATUS_INFO_PATH, _normalize_status)
    return decode_timestamp_response(_edit_children(granted, _SIGNED_DATA_PATH, _sort_sets))


def request_timestamp(digest: str, authority: str) -> bytes:
    """Request a timestamp. Only a hash of `digest` is sent.

    Args:
        digest: The plan digest.
        authority: The timestamp authority's HTTP or HTTPS URL.

    Returns:
        The DER-encoded response.

    Raises:
        InputError: The URL is invalid, the request failed, or the response does not cover `digest`.
    """
    if not authority.startswith(("http://", "https://")):
        raise InputError(
            f"{authority} is not a timestamp authority's address.", "Give its http:// or https:// URL."
        )
    query = TimestampRequestBuilder().data(digest.encode()).hash_algorithm(HashAlgorithm.SHA256).build()
    try:
        request = urllib.request.Request(
            authority, query.as_bytes(), {"Content-Type": "application/timestamp-query"}
        )
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            response_bytes: bytes = response.read(_MAX_RESPONSE_BYTES)
        parse_timestamp_time(response_bytes, digest)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{authority} gave no valid timestamp ({error}).", "Check the address, or name another authority."
        ) from None
    return response_bytes


def parse_timestamp_time(response_bytes: bytes, digest: str) -> datetime:
    """Return the time in a timestamp response, without verifying its signature.

    Raises:
        ValueError: The response is malformed, was not granted, or does not cover `digest`.
    """
    response = _decode_response(response_bytes)
    if response.tst_info.message_imprint.message != hashlib.sha256(digest.encode()).digest():
        raise ValueError("it covers another digest")
    return response.tst_info.gen_time


def _lacks_issuer(response: TimeStampResponse, trusted: Sequence[x509.Certificate]) -> bool:
    """Return whether the signer's chain ends before a self-signed certificate."""
    embedded = map(x509.load_der_x509_certificate, response.signed_data.certificates)
    issuers_by_subject = {certificate.subject: certificate.issuer for certificate in [*embedded, *trusted]}
    for signer in response.signed_data.signer_infos:
        name = signer.issuer
        for _ in issuers_by_subject:
            name = issuers_by_subject.get(name, name)
        if name not in issuers_by_subject:
            return True
    return False


def verify_signature(response_bytes: bytes, digest: str, root_certificate_path: Path) -> SignatureStatus:
    """Check offline whether the signature chains to a certificate in `root_certificate_path`.

    Raises:
        InputError: The file contains no PEM certificate.
    """
    try:
        trusted = x509.load_pem_x509_certificates(root_certificate_path.read_bytes())
    except ValueError:
        raise InputError(
            f"{root_certificate_path} contains no certificate.",
            "Give the authority's root certificate as PEM.",
        ) from None
    response = _decode_response(response_bytes)
    try:
        VerifierBuilder(roots=trusted).build().verify_message(response, digest.encode())
    except VerificationError:
        return "incomplete chain" if _lacks_issuer(response, trusted) else "untrusted"
    return "trusted"
