//! The JSON bodies of requests and answers, besides the values of [`crate::model`]. They follow its rules.

mod lists;
mod register;
mod route;

pub use lists::*;
pub use register::*;
pub use route::*;
