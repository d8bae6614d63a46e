//! The log on standard error, as text or JSON.
//!
//! - One event is one line of bounded length, whatever a client put into its names: control
//!   characters never reach a terminal or start a forged line.
//! - A warning that repeats cannot flood the log. Each call site has its own allowance, and the
//!   next line that it writes says how many were dropped.
//! - A log that cannot be written never stops the server.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use crate::config::{LogFormat, LogLevel, Note};
use crate::warnings::Limiter;

/// The target of events that are never rate-limited, because each is said once in a process's life.
pub const LIFECYCLE: &str = "corestage";

const WARNINGS_PER_WINDOW: u32 = 10;
const WARNING_WINDOW: Duration = Duration::from_secs(60);
const FIELD_BYTES_MAX: usize = 8 << 10;

static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

/// Starts the log. Only the first call in a process sets the format.
pub fn init(level: LogLevel, format: LogFormat) {
    LEVEL.get_or_init(|| {
        let (level, handle) = reload::Layer::new(LevelFilter::OFF);
        let log = formatter(format, |line| drop(io::stderr().write_all(line.as_bytes())));
        let events = Registry::default()
            .with(level)
            .with(filter_fn(|it| it.is_event()));
        let _ = tracing::subscriber::set_global_default(events.with(log));
        handle
    });
    set_level(level);
}

pub fn set_level(level: LogLevel) {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    if let Some(handle) = LEVEL.get() {
        let _ = handle.reload(level);
    }
}

pub fn write_notes(notes: Vec<Note>) {
    for note in notes {
        match note {
            Note::Info(text) => tracing::info!(target: LIFECYCLE, "{text}"),
            Note::Warning(text) => tracing::warn!(target: LIFECYCLE, "{text}"),
        }
    }
}

fn formatter<S>(format: LogFormat, write: fn(String)) -> Box<dyn Layer<S> + Send + Sync>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let call_sites = Limiter::new(WARNINGS_PER_WINDOW, WARNING_WINDOW, usize::MAX).into();
    let output = Output {
        format,
        write,
        call_sites,
    };
    let layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(output);
    match format {
        LogFormat::Text => layer
            .with_target(false)
            .fmt_fields(debug_fn(write_field).delimited(" "))
            .boxed(),
        LogFormat::Json => layer.json().boxed(),
    }
}

/// A value that could pass for further fields is quoted.
fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    let text = shorten(&format!("{value:?}"));
    match field.name() {
        "message" => write!(out, "{text}"),
        name if text.is_empty() || text.contains([' ', '"', '=']) => write!(out, "{name}={text:?}"),
        name => write!(out, "{name}={text}"),
    }
}

struct Output {
    format: LogFormat,
    write: fn(String),
    call_sites: Mutex<Limiter<Identifier>>,
}

/// Takes the formatter's line for one event, which comes in one write.
struct Line<'a> {
    output: &'a Output,
    /// How many were dropped before it. `None` if it is dropped too.
    suppressed: Option<u64>,
}

impl<'a> MakeWriter<'a> for Output {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        let (output, suppressed) = (self, Some(0));
        Line { output, suppressed }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Line<'a> {
        let mut line = self.make_writer();
        if *event.level() <= Level::WARN && event.target() != LIFECYCLE {
            let call_sites = self
                .call_sites
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            line.suppressed = call_sites.admit(event.callsite(), Instant::now());
        }
        line
    }
}

impl io::Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(bytes));
        let line = match (self.output.format, self.suppressed) {
            (_, None) => return Ok(bytes.len()),
            (LogFormat::Text, Some(0)) => line.into_owned(),
            (LogFormat::Text, Some(count)) => format!("{line} suppressed={count}"),
            (LogFormat::Json, Some(count)) => finish_json(serde_json::from_str(&line)?, count),
        };
        (self.output.write)(escape_controls(&line) + "\n");
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Bounds the fields, and puts the message beside them.
fn finish_json(mut event: Value, suppressed: u64) -> String {
    if let Value::Object(fields) = &mut event["fields"] {
        for value in fields.values_mut() {
            if let Value::String(text) = value {
                *text = shorten(text);
            }
        }
        if suppressed > 0 {
            fields.insert("suppressed".to_owned(), suppressed.into());
        }
        event["message"] = fields.remove("message").unwrap_or_default();
    }
    event.to_string()
}

fn shorten(text: &str) -> String {
    let mut starts = text.char_indices().map(|(start, _)| start);
    match starts.find(|&start| start >= FIELD_BYTES_MAX) {
        Some(end) => format!("{}... ({} bytes)", &text[..end], text.len()),
        None => text.to_owned(),
    }
}

/// Makes text safe for one line of a terminal. The escapes are JSON's, so JSON stays valid.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        // Line and paragraph separators, and the marks that make a terminal reorder text.
        let moves_text = matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        match c {
            '\n' => escaped.push_str("\\n"),
            _ if c.is_control() || moves_text => {
                let _ = write!(escaped, "\\u{:04x}", u32::from(c));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\n\u{1b}[2J\u{9b}\u{202e}中";

    /// What is written of one warning too many.
    fn lines(format: LogFormat) -> Vec<String> {
        thread_local!(static LINES: std::cell::RefCell<Vec<String>> = Default::default());
        let log = formatter(format, |line| LINES.with_borrow_mut(|it| it.push(line)));
        let _log = tracing::subscriber::set_default(Registry::default().with(log));
        for _ in 0..=WARNINGS_PER_WINDOW {
            tracing::warn!(topic = %"x y=\r", queue = 3, "{HOSTILE}");
        }
        LINES.take()
    }

    #[test]
    fn text_holds_no_control_character_and_repeats_are_dropped() {
        let expected = r#"Z  WARN a\n\u001b[2J\u009b\u202e中 topic="x y=\r" queue=3"#;
        let lines = lines(LogFormat::Text);
        assert!(lines[0].ends_with(&format!("{expected}\n")), "{lines:?}");
        assert_eq!(lines.len(), WARNINGS_PER_WINDOW as usize);
    }

    #[test]
    fn json_holds_none_either_and_keeps_the_exact_text() {
        let text = &lines(LogFormat::Json)[0];
        assert!(!text.trim_end().contains(char::is_control));
        let json: Value = serde_json::from_str(text).unwrap();
        assert_eq!(json["message"], HOSTILE);
        assert_eq!(json["fields"]["queue"], 3);
        let keys = json.as_object().unwrap().keys();
        assert!(keys.eq(["fields", "level", "message", "target", "timestamp"]));
    }

    #[test]
    fn a_long_field_is_cut_between_characters() {
        let short = shorten(&"中".repeat(FIELD_BYTES_MAX));
        assert!(short.len() < FIELD_BYTES_MAX + 32 && short.ends_with("中... (24576 bytes)"));
    }
}
