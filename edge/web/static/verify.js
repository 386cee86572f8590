// Verifies an excerpt that is dropped on the page or chosen in the dialog.

import { requestJson } from "./api.js";
import { addListener, createElement, getElement } from "./dom.js";
import { formatError } from "./format.js";

const dialog = getElement("verify-dialog");
const excerptInput = getElement("excerpt-file");
const signerInput = getElement("signer-file");
// It is less than the server's MAX_BODY_BYTES, which closes the connection.
const MAX_UPLOAD_BYTES = 500e6;
let controller;

function showResult(className, heading, ...details) {
  getElement("verify-result").replaceChildren(createElement("h3", { className }, heading), ...details);
}

/** An indented line of the report is a statement, and any other line is a heading. */
function createReportLine(line) {
  if (!line.startsWith(" ")) return createElement("h4", {}, line);
  return createElement("p", { className: "statement" }, line.trim());
}

async function verifyFiles() {
  controller?.abort();
  const [[excerpt], [signer]] = [excerptInput.files, signerInput.files];
  if (!excerpt) return showResult("", "Now add the excerpt’s WAV file.");
  if (excerpt.size + (signer?.size ?? 0) > MAX_UPLOAD_BYTES) {
    return showResult("danger", `Not verified: the files exceed ${MAX_UPLOAD_BYTES / 1e6} MB.`);
  }
  const { signal } = (controller = new AbortController());
  showResult("", `Verifying ${excerpt.name}…`);
  const path = `verify-excerpt${signer ? `?signer_size=${signer.size}` : ""}`;
  try {
    const result = await requestJson("POST", path, new Blob([signer ?? "", excerpt]), signal);
    const isComplete = result.verdict === "complete";
    const dropoutNote = isComplete ? "" : ", with a dropout";
    const heading = result.signer_pinned
      ? `Authentic${dropoutNote}, and signed by that device`
      : `Unchanged${dropoutNote}, but the signer is not checked. Add the sender’s device.pub.`;
    const className = result.signer_pinned && isComplete ? "success" : "warning";
    showResult(className, heading, ...result.report.map(createReportLine));
  } catch (error) {
    if (!signal.aborted) showResult("danger", "Not verified", createElement("p", {}, formatError(error)));
  }
}

for (const id of ["verify-open", "keyless-verify"]) addListener(id, "click", () => dialog.showModal());
addListener("verify-close", "click", () => dialog.close());
addListener("excerpt-file", "change", verifyFiles);
addListener("signer-file", "change", verifyFiles);
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  const files = [...event.dataTransfer.files];
  if (!files.length) return;
  event.preventDefault();
  for (const file of files) {
    const transfer = new DataTransfer();
    transfer.items.add(file);
    (/\.pub$/i.test(file.name) ? signerInput : excerptInput).files = transfer.files;
  }
  if (!dialog.open) dialog.showModal();
  verifyFiles();
});
