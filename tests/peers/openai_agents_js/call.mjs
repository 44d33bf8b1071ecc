// The same call as ../user.py describes. No `error` listener is added, so any error ends the process.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

const [host, key, , folder] = process.argv.slice(2);
const { connect } = await import(`${folder}/openai-agents-session.mjs`); // A copy, beside a link to our modules.
const user = { errors: [], text: "", heard_s: 0, interruptions: 0 };
console.error = (...words) => user.errors.push(words.join(" "));
const session = await connect(host, key);
session.on("audio", ({ data }) => (user.heard_s += data.byteLength / 48000));
session.on("audio_interrupted", () => user.interruptions++);
session.transport.on("audio_transcript_delta", ({ delta }) => (user.text += delta));
session.addImage(`data:image/jpeg;base64,${readFileSync(`${folder}/picture.jpg`, "base64")}`, { triggerResponse: false });

const started = performance.now();
let sent = 0;
async function play(pcm) {
  for (let at = 0; at < pcm.length; at += 960) {
    await sleep(Math.max(0, started + 20 * sent++ - performance.now()));
    session.sendAudio(new Uint8Array(pcm.subarray(at, at + 960)).buffer);
  }
}
const quiet = (seconds) => play(Buffer.alloc(48000 * seconds));
async function quietUntil(condition) {
  while (!condition() && sent < 5000) await quiet(0.02);
}

let go = false;
once(process.stdin, "data").then(() => (go = true));
await quietUntil(() => go);
await quiet(1.5);
await play(readFileSync(`${folder}/question.pcm`));
await quietUntil(() => user.text.includes("sunny"));
await quiet(1);
await play(readFileSync(`${folder}/interruption.pcm`));
await quietUntil(() => /goodbye/i.test(user.text));
session.close();
console.log(JSON.stringify(user));
process.stdin.destroy();
