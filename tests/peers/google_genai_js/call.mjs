// Google's JavaScript SDK: a server makes an ephemeral token, and a browser uses it. Then Vertex's path.
import { GoogleGenAI } from "@google/genai";

const [baseUrl, key] = process.argv.slice(2);
const httpOptions = { baseUrl, apiVersion: "v1alpha" };

/** Resolves to what the model said, or to why the call was refused. */
function ask(options) {
  return new Promise((resolve) => {
    let said = "";
    const callbacks = {
      onmessage({ serverContent }) {
        said += serverContent?.outputTranscription?.text ?? "";
        if (serverContent?.generationComplete) resolve(said);
      },
      onclose: ({ reason }) => resolve(reason),
    };
    const config = { systemInstruction: "Mine.", outputAudioTranscription: {} };
    new GoogleGenAI({ httpOptions, ...options }).live.connect({ model: "default", config, callbacks })
      .then((session) => session.sendRealtimeInput({ text: "Hello." }));
  });
}

const liveConnectConstraints = { model: "default", config: { systemInstruction: "Locked." } };
const { name } = await new GoogleGenAI({ apiKey: key, httpOptions }).authTokens.create({ config: { liveConnectConstraints } });
const answers = [await ask({ apiKey: name }), await ask({ apiKey: name }), await ask({ apiKey: key, vertexai: true })];
console.log(JSON.stringify(answers));
process.exit();
