export class DuplexCall extends EventTarget {
    /** @param {Options} [options] */
    constructor(options?: Options);
    /** @type {State} */
    state: State;
    /** The gateway's session object, once the call is open. @type {any} */
    session: any;
    /** The connection in use, which is "websocket" if WebRTC could not connect. @type {"websocket" | "webrtc"} */
    transport: "websocket" | "webrtc";
    conditions: {
        /**
         * Why it is reconnecting, while it is.
         */
        connection: "down" | "moving";
        /**
         * `turnAt` is an estimate, on the clock of `performance.now`.
         */
        queue: {
            position: number;
            hasModel: boolean;
            turnAt: number | null;
        } | null;
        modelLost: boolean;
        modelStarting: boolean;
        modelBehind: boolean;
        shuttingDown: boolean;
    };
    get echoCancelled(): boolean;
    get microphone(): "on" | "muted" | "off";
    get video(): "off" | "camera" | "screen";
    /** What `video` will be once a slow camera has opened. */
    get wantedVideo(): "off" | "camera" | "screen";
    /**
     * `addEventListener`, with the `detail` and its type.
     * @template {keyof Details} Type @param {Type} type @param {(detail: Details[Type]) => void} listener
     */
    on<Type extends keyof Details>(type: Type, listener: (detail: Details[Type]) => void): void;
    /** Never throws: a failure arrives as an `ended` event. During a call it does nothing. */
    start(): Promise<void>;
    hangUp(): void;
    /** Sends any client event of the OpenAI Realtime dialect, as soon as the call is live. @param {object} event */
    send(event: object): void;
    /** A typed message. If it never reaches the gateway, it comes back as an `unsent` event. @param {string} text */
    say(text: string): void;
    /** Ends the user's turn, for a gateway without voice detection. */
    finishTurn(): void;
    /** Answers a `tool` event whose state is "awaits_approval". @param {string} approvalId @param {boolean} approve */
    approve(approvalId: string, approve: boolean): void;
    interrupt(): void;
    /** @param {boolean} muted */
    setMuted(muted: boolean): void;
    /** After a `microphone_lost` notice, opens whichever microphone is there now. */
    reopenMicrophone(): Promise<void>;
    /** @param {string} instructions */
    setInstructions(instructions: string): void;
    /** @param {"camera" | "next-camera" | "screen" | "unshare" | "off"} source "unshare" is what came before the screen. */
    setVideo(source: "camera" | "next-camera" | "screen" | "unshare" | "off"): Promise<void>;
    /** After an `autoplay_blocked` notice, call this from a click. */
    resumeSound(): Promise<void>;
    #private;
}
export type State = "idle" | "connecting" | "waiting" | "reconnecting" | "recovering" | "listening" | "hearing" | "thinking" | "speaking";
export type Notice = {
    code: string;
    message: string;
    reason?: string;
    position?: number;
    wait_s?: number;
};
/**
 * What is true of the call just now.
 */
export type Conditions = {
    /**
     * Why it is reconnecting, while it is.
     */
    connection: "down" | "moving";
    /**
     * `turnAt` is an estimate, on the clock of `performance.now`.
     */
    queue: {
        position: number;
        hasModel: boolean;
        turnAt: number | null;
    } | null;
    modelLost: boolean;
    modelStarting: boolean;
    modelBehind: boolean;
    shuttingDown: boolean;
};
export type Options = {
    /**
     * The gateway. By default, where this module came from.
     */
    url?: string | URL | undefined;
    transport?: "websocket" | "webrtc" | undefined;
    /**
     * Shows the camera.
     */
    video?: HTMLVideoElement | null | undefined;
    /**
     * A client secret or API key. A function is asked at each start.
     */
    key?: string | (() => string | Promise<string>) | undefined;
    model?: string | undefined;
    instructions?: string | undefined;
    unitReports?: "none" | "timings" | "thumbnails" | "pictures" | undefined;
    /**
     * The page shows the calls of the gateway's MCP tools, and asks for approvals.
     */
    mcpEvents?: boolean | undefined;
};
/**
 * The `detail` of each event.
 */
export type Details = {
    state: State;
    session: any;
    caption: import("./captions.js").Caption;
    tool: import("./tool-calls.js").ToolCall;
    levels: {
        you: number;
        model: number;
    };
    unit: any;
    microphone: "on" | "muted" | "off";
    video: "camera" | "screen" | "off";
    notice: Notice;
    unsent: string;
    ended: Notice | null;
    event: any;
};
