// The transcript, which follows the audio, and the controls of a transcription.

import { requestJson } from "./api.js";
import { addListener, createElement, getElement, setText } from "./dom.js";
import { formatError, formatProgress, formatTime } from "./format.js";
import { playerEvents, playFrom } from "./player.js";
import { setSelectedSpan } from "./selection.js";

const container = getElement("transcript");
// Each word is { element, startSeconds, endSeconds }, in time order.
let words = [];
let currentElement = null;
let recordingId = null;
let transcript = null;
let isTranscribing = false;
// The formatted progress at which the text of a running transcription was last loaded.
let loadedProgress = null;

export function showTranscript(id, newTranscript, task) {
  if (id !== recordingId) {
    setText("transcript-error", "");
    isTranscribing = false;
  }
  [recordingId, transcript, words, currentElement] = [id, newTranscript, [], null];
  const fragment = new DocumentFragment();
  for (const segment of transcript?.segments ?? []) {
    const elements = segment.map(([startSeconds, endSeconds, text]) => {
      const element = createElement("span", { startSeconds }, text);
      words.push({ element, startSeconds, endSeconds });
      return element;
    });
    const [[startSeconds]] = segment;
    const button = createElement("button", { className: "link" }, formatTime(startSeconds));
    const text = createElement("span", { dir: "auto", lang: transcript.language }, ...elements);
    fragment.append(createElement("p", { startSeconds }, button, text));
  }
  container.replaceChildren(fragment);
  renderControls(task);
}

function renderControls(task) {
  const isComplete = transcript?.is_complete ?? false;
  getElement("transcribe").hidden = isComplete;
  getElement("language").hidden = Boolean(transcript) || isTranscribing;
  setText("transcribe", isTranscribing ? "Pause transcription" : transcript ? "Resume" : "Transcribe");
  const progress = getElement("transcription-progress");
  progress.hidden = !isTranscribing;
  let message = "No transcript yet. Transcribe it on this computer to make it searchable.";
  if (isTranscribing && task?.completed_seconds) {
    progress.value = task.completed_seconds / task.total_seconds;
    message = `Transcribing: ${formatProgress(task)} done.`;
  } else if (isTranscribing) {
    progress.removeAttribute("value");
    message = "Starting. The first use downloads the speech model.";
  } else if (isComplete) message = words.length ? "" : "No speech was found.";
  else if (transcript) message = "This transcript is unfinished. Resume it to add the rest.";
  setText("transcript-status", message);
}

/** Show the server's transcription `task`, and load the text as it advances and when it ends. */
export async function showTranscriptionTask(task) {
  const id = recordingId;
  const wasTranscribing = isTranscribing;
  isTranscribing = task?.id === id && task.is_running;
  const hasEnded = wasTranscribing && !isTranscribing;
  if (hasEnded) setText("transcript-error", formatError(task?.id === id && task.error));
  // Replacing the text would discard a selection in it.
  const hasAdvanced = isTranscribing && formatProgress(task) !== loadedProgress && getSelection().isCollapsed;
  if (hasEnded || hasAdvanced) {
    loadedProgress = hasEnded ? null : formatProgress(task);
    const recording = await requestJson("GET", `recordings/${id}`);
    if (id !== recordingId) return;
    showTranscript(id, recording.transcript, task);
  } else renderControls(task);
}

addListener("transcribe", "click", async () => {
  setText("transcript-error", "");
  try {
    if (isTranscribing) return await requestJson("DELETE", "transcription");
    const language = getElement("language").value.trim().toLowerCase();
    const task = await requestJson("POST", `recordings/${recordingId}/transcribe`, { language });
    isTranscribing = task.id === recordingId;
    await showTranscriptionTask(task);
  } catch (error) {
    setText("transcript-error", formatError(error));
  }
});

addListener("transcript", "click", ({ target }) => {
  const startSeconds = target.startSeconds ?? target.closest("p")?.startSeconds;
  const isSelecting = !getSelection().isCollapsed && !target.matches("button");
  if (startSeconds !== undefined && !isSelecting) playFrom(startSeconds);
});

document.addEventListener("selectionchange", () => {
  const selection = getSelection();
  if (selection.isCollapsed || !container.contains(selection.anchorNode)) return;
  const range = selection.getRangeAt(0);
  // A range also intersects a word that it only touches, and that word must not be disclosed.
  const hasSelectedText = ({ element }) => {
    if (!range.intersectsNode(element)) return false;
    const node = element.firstChild;
    const start = range.startContainer === node ? range.startOffset : 0;
    const end = range.endContainer === node ? range.endOffset : undefined;
    const endsBefore = range.endContainer === element && range.endOffset === 0;
    const startsAfter = range.startContainer === element && range.startOffset > 0;
    return !endsBefore && !startsAfter && node.data.slice(start, end).trim() !== "";
  };
  const selected = words.filter(hasSelectedText);
  if (selected.length) setSelectedSpan(selected[0].startSeconds, selected.at(-1).endSeconds);
});

playerEvents.addEventListener("position", ({ detail: seconds }) => {
  const element = words.findLast((word) => word.startSeconds <= seconds + 0.001)?.element ?? null;
  if (element === currentElement) return;
  const [previousParagraph, paragraph] = [currentElement?.closest("p"), element?.closest("p")];
  for (const node of [currentElement, previousParagraph]) node?.classList.remove("current");
  for (const node of [element, paragraph]) node?.classList.add("current");
  currentElement = element;
  const isSelecting = !getSelection().isCollapsed && container.matches(":hover");
  if (paragraph && paragraph !== previousParagraph && !isSelecting) {
    const top = paragraph.offsetTop - container.scrollTop;
    if (top < 0 || top + paragraph.offsetHeight > container.clientHeight) {
      container.scrollTop = paragraph.offsetTop - container.clientHeight / 4;
    }
  }
});
