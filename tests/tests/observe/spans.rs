//! What the application's subscriber and recorder get. Each test has a process, to install them in.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use fanfold::{Communicator, TraceContext};
use fanfold_actors::observe::{Activity, Span};
use fanfold_tests::processes::{Process, wait_until};
use fanfold_tests::ranks::{assert_works, each, together, world};
use futures::FutureExt;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use parking_lot::Mutex;
use tracing::span::{Attributes, Id, Record};
use tracing::{Instrument, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::job::{Job, is_rank};

/// Runs `test` in a process of its own, on a world that has made calls while nobody watched.
fn alone(test: impl FnOnce(Vec<Communicator>)) {
    if is_rank() {
        let comms = world(2, "shm");
        assert_works(&comms);
        assert!(!fanfold_actors::observe::is_on());
        test(comms);
    } else {
        Process::start(Job::on_one_host(1).command(0).env_remove("FANFOLD_TRACE")).succeeds();
    }
}

/// A line for each event, and for each span that has closed: its path from the root, and its fields.
static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Lines;

fn fields(line: &mut String) -> impl tracing::field::Visit {
    |field: &tracing::field::Field, value: &dyn Debug| write!(line, " {field}={value:?}").unwrap()
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, cx: Context<'_, S>) {
        let span = cx.span(id).unwrap();
        let mut line = span.scope().from_root().map(|span| span.name()).collect::<Vec<_>>().join("/");
        attributes.record(&mut fields(&mut line));
        span.extensions_mut().insert(line);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, cx: Context<'_, S>) {
        values.record(&mut fields(cx.span(id).unwrap().extensions_mut().get_mut().unwrap()));
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut fields(&mut line));
        LINES.lock().push(line);
    }

    fn on_close(&self, id: Id, cx: Context<'_, S>) {
        LINES.lock().extend(cx.span(&id).unwrap().extensions_mut().remove::<String>());
    }
}

fn subscribe() {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Lines)).unwrap();
}

fn count(start: &str, part: &str) -> usize {
    LINES.lock().iter().filter(|line| line.starts_with(start) && line.contains(part)).count()
}

#[test]
fn a_late_subscriber_gets_calls_below_the_callers_span_with_their_stages() {
    alone(|comms| {
        subscribe();
        each(comms.clone(), async |comm| {
            let step = async {
                comm.all_reduce(&mut [1f32, 2.0]).await.unwrap();
                comm.lane(9).all_reduce(&mut vec![1u8; 1 << 20]).await.unwrap();
                comm.send(&[1u16; 3], 1 - comm.rank()).await.unwrap();
                comm.recv_vec::<u16>(None).await.unwrap();
                assert!(comm.recv_vec::<u16>(None).now_or_never().is_none());
            };
            step.instrument(tracing::info_span!("step")).await;
        });
        assert_eq!(count("step/call op=\"all_reduce\"", "bytes=8"), 2, "{LINES:#?}");
        assert_eq!(count("step/call op=\"all_reduce\" rank=1 lane=9", "bytes=1048576"), 1);
        assert_eq!(count("step/call op=\"send\" rank=0", "peer=1 bytes=6"), 1);
        assert_eq!(count("step/call op=\"recv\" rank=0", "peer=1 bytes=6"), 1);
        assert_eq!(count("step/call op=\"recv\"", "error=cancelled"), 2);
        assert!(count("step/call/stage", "reduce block") >= 2);
        wait_until("an actor had a span", || count("actor", "shared-memory") > 0);

        assert!(comms[0].with_timeout(std::time::Duration::from_millis(50)).barrier().wait().is_err());
        comms[0].timeout_report().wait().unwrap();
        assert_eq!(count("WARN", "the waiting ends at rank 1"), 1);
        assert_eq!(count("call", "rank 1 never entered the call"), 1);
        assert_eq!(count("call ", ""), 1, "the inquiry has no spans: {LINES:#?}");
    });
}

#[test]
fn a_context_passes_down_and_reads_as_a_traceparent() {
    alone(|_| {
        let text = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let given: TraceContext = format!(" {}\r\n", text.to_uppercase()).parse().unwrap();
        assert_eq!(given.to_string(), text);
        for bad in ["", &text[1..], &format!("{text}-00"), &text.replace("b7ad6b7169203331", &"0".repeat(16))]
        {
            assert!(bad.parse::<TraceContext>().is_err(), "{bad}");
        }
        subscribe();
        let outer = Span::begin(|| Activity::call("rpc_serve").in_trace(Some(given)));
        let inner = || Span::begin(|| Activity::call("rpc_call").in_trace(None)).context().unwrap();
        let (below, apart) = (outer.within(inner), inner());
        assert!(below.trace_id() == given.trace_id() && below.span_id() != given.span_id());
        assert_ne!(apart.trace_id(), given.trace_id());
        drop(outer);
        assert_eq!(count("call op=\"rpc_serve\"", &format!("remote_parent={text}")), 1);
    });
}

#[test]
fn a_late_recorder_counts_every_call() {
    alone(|comms| {
        let recorder = DebuggingRecorder::new();
        let snapshotter = recorder.snapshotter();
        recorder.install().unwrap();
        each(comms.clone(), async |comm| {
            for count in [1, 10, 100_000] {
                comm.all_reduce(&mut vec![1f32; count]).await.unwrap();
            }
        });
        together(&comms, async |comm| comm.all_reduce(&mut vec![1u8; 1 + comm.rank()]).await.unwrap_err());
        let describe = |(key, _, _, value): (metrics_util::CompositeKey, _, _, _)| {
            let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
            let total = match value {
                DebugValue::Counter(total) => total,
                DebugValue::Histogram(times) => times.iter().filter(|time| time.0 > 0.0).count() as u64,
                DebugValue::Gauge(_) => unreachable!(),
            };
            format!("{} {} {total}", key.key().name(), labels.join(" "))
        };
        let mut lines: Vec<_> = snapshotter.snapshot().into_vec().into_iter().map(describe).collect();
        lines.sort();
        let expected = [
            "fanfold_bytes_total all_reduce 800088",
            "fanfold_call_seconds all_reduce 6",
            "fanfold_calls_total all_reduce error 2",
            "fanfold_calls_total all_reduce ok 6",
        ];
        assert_eq!(lines, expected);
    });
}

#[test]
fn a_recorder_without_fields_is_noticed() {
    static HISTOGRAMS: AtomicUsize = AtomicUsize::new(0);
    struct Bare;

    impl Recorder for Bare {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
            Counter::noop()
        }
        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }
        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            HISTOGRAMS.fetch_add(1, Ordering::Relaxed);
            Histogram::noop()
        }
    }

    alone(|comms| {
        assert!(metrics::set_global_recorder(Bare).is_ok());
        assert_works(&comms);
        assert_eq!(HISTOGRAMS.load(Ordering::Relaxed), 2);
    });
}
