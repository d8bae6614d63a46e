//! Tables for millions of rows, in which no single change moves more than a small part of them.

mod chunked;
mod split;

pub(crate) use chunked::{ChunkedMap, Place};
pub(crate) use split::{SplitMap, SplitTable};
