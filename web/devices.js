// The microphone, the camera and the screen, with failures in plain words.
import { CallError } from "./errors.js";

export async function openMicrophone() {
  if (!navigator.mediaDevices?.getUserMedia) {
    throw new CallError("insecure_origin", "Browsers give the microphone only to secure pages. " +
      "Open this page at localhost, or start the gateway with --self-signed and use https.");
  }
  try {
    const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true };
    return (await navigator.mediaDevices.getUserMedia({ audio })).getAudioTracks()[0];
  } catch (error) {
    throw error.name === "NotAllowedError"
      ? new CallError("permission_denied", "The microphone is blocked. Allow it in the site's settings, then try again.")
      : new CallError("no_microphone", "No microphone could be opened. Check that one is connected and not in use.");
  }
}

/** That camera or the default one; with `next`, the one after it. */
export async function openCamera(deviceId, { next = false } = {}) {
  if (next) {
    const ids = (await navigator.mediaDevices.enumerateDevices())
      .filter((device) => device.kind === "videoinput").map((device) => device.deviceId);
    deviceId = ids[(ids.indexOf(deviceId) + 1) % ids.length];
  }
  const video = { width: { ideal: 640 }, height: { ideal: 480 }, ...(deviceId && { deviceId: { exact: deviceId } }) };
  return (await navigator.mediaDevices.getUserMedia({ video })).getVideoTracks()[0];
}

export async function openScreen() {
  const video = { frameRate: { max: 5 }, width: { max: 1280 } };
  return (await navigator.mediaDevices.getDisplayMedia({ video })).getVideoTracks()[0];
}
