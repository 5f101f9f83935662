// Runs the trace processor of Perfetto's web page: its requests come on standard input, and its replies
// go to standard output. The argument is the page's folder. The engine expects to be a browser's worker.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { createContext, runInContext } from "node:vm";

const read = (name) => readFileSync(join(process.argv[2], name));

class XMLHttpRequest {
  open(_method, name) {
    this.response = read(name);
  }
  send() {}
}

// Its warnings are about progress. A failure comes as a reply or an exception.
const quiet = { ...console, warn() {} };
const worker = createContext({ XMLHttpRequest, URL, TextDecoder, performance, crypto, console: quiet });
Object.assign(worker, { self: worker, WorkerGlobalScope: Object, location: { href: "https://perfetto.invalid/" } });
runInContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
// The engine finishes starting once this script has yielded.
setTimeout(() => port.onmessage({ data: runInContext("Uint8Array", worker).from(readFileSync(0)) }));
