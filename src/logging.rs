//! The log on standard error, as text or JSON.
//!
//! - One event is one line of bounded length, whatever a client put into its names: control
//!   characters never reach a terminal or start a forged line.
//! - A warning that repeats cannot flood the log. Each call site has its own allowance, and the
//!   next line that it writes says how many were dropped.
//! - A log that cannot be written never stops the server.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::{Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::config::{LogFormat, LogLevel, Note};

/// The target of events that are never rate-limited, because each is said once in a process's life.
pub const LIFECYCLE: &str = "corestage";

const WARNINGS_PER_WINDOW: u32 = 10;
const WARNING_WINDOW: Duration = Duration::from_secs(60);
const FIELD_BYTES_MAX: usize = 8 << 10;

/// Read only when a call site's interest is worked out, not for each event.
static LEVEL: RwLock<LevelFilter> = RwLock::new(LevelFilter::INFO);

/// Starts the log. Only the first call in a process sets the format.
pub fn init(level: LogLevel, format: LogFormat) {
    let log = Log {
        format,
        allowances: Mutex::default(),
    };
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(log));
    set_level(level);
}

pub fn set_level(level: LogLevel) {
    *LEVEL.write().unwrap_or_else(PoisonError::into_inner) = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    tracing::callsite::rebuild_interest_cache();
}

pub fn write_notes(notes: Vec<Note>) {
    for note in notes {
        match note {
            Note::Info(text) => tracing::info!(target: LIFECYCLE, "{text}"),
            Note::Warning(text) => tracing::warn!(target: LIFECYCLE, "{text}"),
        }
    }
}

fn level() -> LevelFilter {
    *LEVEL.read().unwrap_or_else(PoisonError::into_inner)
}

struct Log {
    format: LogFormat,
    allowances: Mutex<HashMap<Identifier, Allowance>>,
}

impl<S: Subscriber> Layer<S> for Log {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_event() && *metadata.level() <= level()
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_event() && *metadata.level() <= level() {
            Interest::always()
        } else {
            Interest::never()
        }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(level())
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let Some(suppressed) = self.admit(metadata) else {
            return;
        };
        let mut line = Line::new(metadata);
        event.record(&mut line);
        if suppressed > 0 {
            line.fields.push(("suppressed", suppressed.into()));
        }
        let text = match self.format {
            LogFormat::Text => line.to_text(),
            LogFormat::Json => line.to_json(),
        };
        let _ = io::stderr().write_all((text + "\n").as_bytes());
    }
}

impl Log {
    fn admit(&self, metadata: &Metadata<'_>) -> Option<u64> {
        if *metadata.level() > Level::WARN || metadata.target() == LIFECYCLE {
            return Some(0);
        }
        let now = Instant::now();
        let allowances = self.allowances.lock();
        let mut allowances = allowances.unwrap_or_else(PoisonError::into_inner);
        let allowance = allowances.entry(metadata.callsite());
        allowance.or_insert(Allowance::new(now)).admit(now)
    }
}

/// What one call site may still write.
struct Allowance {
    window_start: Instant,
    written: u32,
    suppressed: u64,
}

impl Allowance {
    fn new(now: Instant) -> Self {
        Self {
            window_start: now,
            written: 0,
            suppressed: 0,
        }
    }

    /// If this event may be written, how many were dropped since the last one.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if now.duration_since(self.window_start) >= WARNING_WINDOW {
            self.window_start = now;
            self.written = 0;
        }
        if self.written == WARNINGS_PER_WINDOW {
            self.suppressed += 1;
            return None;
        }
        self.written += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}

struct Line {
    timestamp: String,
    level: Level,
    target: &'static str,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    fn new(metadata: &Metadata<'static>) -> Self {
        let mut timestamp = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut timestamp));
        Self {
            timestamp,
            level: *metadata.level(),
            target: metadata.target(),
            message: String::new(),
            fields: Vec::new(),
        }
    }

    fn to_text(&self) -> String {
        let mut text = format!("{} {:5} {}", self.timestamp, self.level, self.message);
        for (name, value) in &self.fields {
            let is_word = |text: &str| !text.is_empty() && !text.contains([' ', '"', '=']);
            let _ = match value {
                Value::String(word) if is_word(word) => write!(text, " {name}={word}"),
                quoted => write!(text, " {name}={quoted}"),
            };
        }
        escape_controls(&text)
    }

    fn to_json(&self) -> String {
        let fields = self.fields.iter();
        let fields: serde_json::Map<_, _> = fields.map(|(n, v)| ((*n).into(), v.clone())).collect();
        let json = serde_json::json!({
            "timestamp": self.timestamp,
            "level": self.level.as_str(),
            "target": self.target,
            "message": self.message,
            "fields": fields,
        });
        escape_controls(&json.to_string())
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        let text = shorten(value);
        match field.name() {
            "message" => self.message = text,
            name => self.fields.push((name, text.into())),
        }
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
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

    fn line() -> Line {
        Line {
            timestamp: "T".into(),
            level: Level::WARN,
            target: "t",
            message: HOSTILE.into(),
            fields: vec![("topic", "x y=\r".into()), ("queue", 3.into())],
        }
    }

    #[test]
    fn text_holds_no_control_character() {
        let expected = r#"T WARN  a\n\u001b[2J\u009b\u202e中 topic="x y=\r" queue=3"#;
        assert_eq!(line().to_text(), expected);
    }

    #[test]
    fn json_holds_none_either_and_keeps_the_exact_text() {
        let text = line().to_json();
        assert!(!text.contains(char::is_control));
        let json: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(json["message"], HOSTILE);
        assert_eq!(json["fields"]["queue"], 3);
    }

    #[test]
    fn a_long_field_is_cut_between_characters() {
        let short = shorten(&"中".repeat(FIELD_BYTES_MAX));
        assert!(short.len() < FIELD_BYTES_MAX + 32 && short.ends_with("中... (24576 bytes)"));
    }

    #[test]
    fn repeats_are_dropped_and_then_counted() {
        let start = Instant::now();
        let mut allowance = Allowance::new(start);
        let written = (0..100).filter_map(|_| allowance.admit(start)).count();
        assert_eq!(written, WARNINGS_PER_WINDOW as usize);
        assert_eq!(allowance.admit(start + WARNING_WINDOW), Some(90));
        assert_eq!(allowance.admit(start + WARNING_WINDOW), Some(0));
    }
}
