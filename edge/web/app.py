"""The routes of the page. `RequestGuard` authenticates each request before it gets here."""

import mimetypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from edge.bundle.crypto import format_signer
from edge.errors import DamagedError, InputError, LmicError
from edge.excerpt.result import Excerpt
from edge.library.contents import SidecarContents
from edge.library.recognizer import Recognizer
from edge.library.search import SearchQuery
from edge.library.sidecar import EditConflictError
from edge.storage.paths import is_directory
from edge.web import media
from edge.web.catalog import Entry
from edge.web.errors import BusyError, LockedError, serialize_error
from edge.web.excerpts import export_excerpt, verify_excerpt_bytes
from edge.web.parameters import get_span, get_text_field
from edge.web.recording import RecordingTask, has_simulated_enrollment
from edge.web.server import MAX_BODY_BYTES
from edge.web.session import Session
from edge.web.transcription import TranscriptionTask

type Json = dict[str, Any]

MAX_MATCH_COUNT = 200
_MAX_CHUNK_SECONDS = 60
_MAX_EXPORT_SECONDS = 3600
# Two fields of 100,000 characters fit, with each character escaped as a surrogate pair.
_MAX_JSON_BYTES = 4 << 20
_STATUS_BY_ERROR_TYPE = {LockedError: 423, BusyError: 409, EditConflictError: 409}


def create_app(
    session: Session, home: Path, recognizer: Recognizer, format_report: Callable[[Excerpt], str]
) -> Flask:
    """Return the application. `format_report` states what an excerpt proves, as `verify` does."""
    # The Windows registry can map .js to text/plain, which a browser refuses as a module.
    mimetypes.add_type("text/javascript", ".js")
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_JSON_BYTES

    @app.errorhandler(Exception)
    def report_error(error: Exception) -> tuple[Json, int]:
        """Return any error as JSON. Flask's own handler would log the request."""
        if isinstance(error, HTTPException):
            return {"error": {"message": error.name, "hint": error.description}}, error.code or 500
        default_status = 400 if isinstance(error, LmicError) else 500
        status = _STATUS_BY_ERROR_TYPE.get(type(error), default_status)
        return {"error": serialize_error(error)}, status

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    _add_session_routes(app, session, home)
    _add_catalog_routes(app, session)
    _add_sidecar_routes(app, session, recognizer)
    _add_media_routes(app, session, format_report)
    _add_recorder_routes(app, session, home)
    return app


def _get_entry(session: Session, entry_id: str) -> Entry:
    return session.get_catalog().entries.get(entry_id) or abort(404, "reload the list")


def _add_session_routes(app: Flask, session: Session, home: Path) -> None:
    can_record = has_simulated_enrollment(home)

    @app.get("/api/session")
    def get_session() -> Json:
        is_locked, task = session.catalog is None, session.transcription
        return {
            "is_locked": is_locked,
            "has_keys": bool(session.key_paths),
            "can_record": can_record,
            "idle_timeout_seconds": session.idle_timeout_seconds,
            "transcription": task.get_status() if task and not is_locked else None,
        }

    @app.post("/api/unlock")
    def unlock_library() -> Json:
        session.unlock_library(get_text_field("passphrase"))
        return get_session()

    @app.post("/api/lock")
    def lock_library() -> Json:
        session.lock_library()
        return get_session()

    @app.post("/api/activity")
    def record_activity() -> Json:
        session.record_activity()
        return {}


def _add_catalog_routes(app: Flask, session: Session) -> None:
    @app.get("/api/recordings")
    def list_recordings() -> Json:
        return {"recordings": [entry.row for entry in session.get_catalog().entries.values()]}

    @app.post("/api/rescan")
    def rescan_bundles() -> Json:
        session.get_catalog().scan_bundles()
        return list_recordings()

    @app.post("/api/recordings/<entry_id>/verify")
    def verify_recording(entry_id: str) -> Json:
        entry = _get_entry(session, entry_id)
        entry.verify_optics()
        return entry.row

    @app.post("/api/search")
    def search_recordings() -> Json:
        entries, query = session.get_catalog().entries, SearchQuery(get_text_field("query"))
        matches: list[Json] = []
        match_count = unsearched_count = 0
        for entry in sorted(entries.values(), key=lambda e: e.row.get("started", ""), reverse=True):
            try:
                contents = entry.get_sidecar().read_contents()
            except LmicError:
                contents = SidecarContents()
            unsearched_count += not (contents.transcript and contents.transcript.is_complete)
            found = query.find_matches(contents)
            match_count += len(found)
            matches += [
                {
                    "id": entry.id,
                    "field": match.field,
                    "start_seconds": match.start_seconds,
                    # JavaScript indexes UTF-16 units, so the text is split here.
                    "parts": [
                        match.text[: match.match_start],
                        match.text[match.match_start : match.match_end],
                        match.text[match.match_end :],
                    ],
                }
                for match in found[: MAX_MATCH_COUNT - len(matches)]
            ]
        return {
            "matches": matches,
            "match_count": match_count,
            "unsearched_count": unsearched_count,
        }


def _add_sidecar_routes(app: Flask, session: Session, recognizer: Recognizer) -> None:
    @app.get("/api/recordings/<entry_id>")
    def get_recording(entry_id: str) -> Json:
        entry = _get_entry(session, entry_id)
        if not entry.row.get("is_loaded"):
            entry.load_metadata()
        try:
            contents = entry.get_sidecar().read_contents()
        except LmicError as error:
            is_damaged = isinstance(error, DamagedError) and not isinstance(entry.key, LmicError)
            return {
                "row": entry.row,
                "sidecar_error": serialize_error(error),
                "is_sidecar_damaged": is_damaged,
                "can_unlock": not entry.has_owner_key() and session.get_catalog().has_locked_keys(),
            }
        entry.update_row(title=contents.title)
        transcript = contents.transcript
        return {
            "row": entry.row,
            "title": contents.title,
            "notes": contents.notes,
            "transcript": transcript
            and {
                "language": transcript.language,
                "is_complete": transcript.is_complete,
                "segments": [segment.words for segment in transcript.segments],
            },
        }

    @app.put("/api/recordings/<entry_id>/<any(title, notes):field_name>")
    def update_field(entry_id: str, field_name: str) -> Json:
        entry = _get_entry(session, entry_id)
        changed: Json = {field_name: get_text_field("value")}
        expected: Json = {field_name: get_text_field("expected")}
        contents = entry.get_sidecar().update_contents(
            **changed, expected=SidecarContents(**expected)
        )
        entry.update_row(title=contents.title)
        return {"row": entry.row, "value": getattr(contents, field_name)}

    @app.post("/api/recordings/<entry_id>/reset-sidecar")
    def move_damaged_sidecar(entry_id: str) -> Json:
        _get_entry(session, entry_id).get_sidecar().move_damaged_file()
        return {}

    @app.post("/api/recordings/<entry_id>/transcribe")
    def start_transcription(entry_id: str) -> Json:
        language = get_text_field("language") or None
        with session.mutex:
            entry = _get_entry(session, entry_id)
            if session.transcription and session.transcription.is_running:
                raise BusyError(
                    "another transcription is running", hint="wait for it, or pause it first"
                )
            session.transcription = TranscriptionTask(entry, recognizer, language)
            return session.transcription.get_status()

    @app.delete("/api/transcription")
    def cancel_transcription() -> Json:
        if session.transcription:
            session.transcription.cancel_transcription()
        return {}


def _add_media_routes(
    app: Flask, session: Session, format_report: Callable[[Excerpt], str]
) -> None:
    @app.get("/api/recordings/<entry_id>/audio")
    def get_audio(entry_id: str) -> Response:
        data = media.read_pcm(_get_entry(session, entry_id), get_span(_MAX_CHUNK_SECONDS))
        return Response(data, mimetype="application/octet-stream")

    @app.get("/api/recordings/<entry_id>/waveform")
    def get_waveform(entry_id: str) -> Json:
        return media.read_waveform(_get_entry(session, entry_id), get_span(_MAX_CHUNK_SECONDS))

    @app.post("/api/recordings/<entry_id>/<any(excerpt, anonymized):export_type>")
    def export_span(entry_id: str, export_type: str) -> Response:
        export = export_excerpt if export_type == "excerpt" else media.export_anonymized
        data = export(_get_entry(session, entry_id), get_span(_MAX_EXPORT_SECONDS))
        return Response(data, mimetype="audio/wav")

    @app.get("/api/recordings/<entry_id>/signer")
    def get_signer_file(entry_id: str) -> Response:
        text = format_signer(_get_entry(session, entry_id).get_key().signer)
        return Response(text, mimetype="application/octet-stream")

    @app.post("/api/verify-excerpt")
    def verify_excerpt() -> Json:
        """Verify the body, which is `signer_size` bytes of device.pub and then the excerpt.

        Werkzeug would spool a multipart body to a temporary file.
        """
        request.max_content_length = MAX_BODY_BYTES
        data, signer_size = request.get_data(), request.args.get("signer_size", None, int)
        signer_data = None if signer_size is None else data[:signer_size]
        excerpt = verify_excerpt_bytes(data[signer_size:], signer_data)
        return excerpt.to_dict() | {"report": format_report(excerpt).splitlines()[1:]}


def _add_recorder_routes(app: Flask, session: Session, home: Path) -> None:
    directory = next(filter(is_directory, session.paths), None)

    def add_bundles(paths: list[Path]) -> str | None:
        with session.mutex:
            if directory is None:
                session.paths += paths
            if (catalog := session.catalog) is None:
                return None
            catalog.paths = session.paths
            catalog.scan_bundles()
            entry = catalog.find_entry(paths[0])
            return entry.id if entry else None

    @app.get("/api/recorder")
    def get_recorder_status() -> Json:
        session.get_catalog()
        return session.recording.get_status() if session.recording else {"phase": "finished"}

    @app.post("/api/recorder")
    def start_recording() -> Json:
        with session.mutex:
            session.get_catalog()
            if not has_simulated_enrollment(home):
                raise InputError(
                    f"{home} holds no simulated enrollment, which recording from the page needs",
                    hint="run `lmic-edge demo`, and then the command that it prints",
                )
            if session.recording and session.recording.thread.is_alive():
                raise BusyError("a recording is running", hint="stop it first")
            session.recording = RecordingTask(home, directory, add_bundles)
        return get_recorder_status()

    @app.delete("/api/recorder")
    def stop_recording() -> Json:
        if session.recording:
            session.recording.stop_recording()
        return {}
