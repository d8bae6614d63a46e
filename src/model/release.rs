//! What a client says about itself: its language and its release.

/// Declares numbers with names. Any number can arrive, so the type is no enum.
macro_rules! codes {
    ($(#[$doc:meta])* $type:ident($number:ty): $($name:ident = $value:literal,)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(pub $number);

        impl $type {
            $(pub const $name: Self = Self($value);)*

            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => write!(f, "{name} ({})", self.0),
                    None => write!(f, "{}", self.0),
                }
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}
pub(crate) use codes;

codes! {
    /// What a peer is written in.
    Language(u8):
    JAVA = 0,
    CPP = 1,
    DOTNET = 2,
    PYTHON = 3,
    DELPHI = 4,
    ERLANG = 5,
    RUBY = 6,
    OTHER = 7,
    HTTP = 8,
    GO = 9,
    PHP = 10,
    OMS = 11,
    RUST = 12,
    NODE_JS = 13,
}

impl Language {
    pub(crate) fn from_name(name: &[u8]) -> Self {
        let named = |language: &Self| language.name().map(str::as_bytes) == Some(name);
        (0..=Self::NODE_JS.0)
            .map(Self)
            .find(named)
            .unwrap_or(Self::OTHER)
    }
}

/// A release of RocketMQ, as its ordinal in the list of all releases.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub i32);

impl Version {
    /// From here on a consumer can be told to reset its offsets.
    pub const V3_0_7_SNAPSHOT: Self = Self(28);
    /// From here on a registration wraps its topics in a larger body.
    pub const V3_0_11: Self = Self(37);
    /// From here on a consumer can be asked for its running state.
    pub const V3_1_8_SNAPSHOT: Self = Self(62);
    /// From here on a request's `maxReconsumeTimes` overrides the group's.
    pub const V3_4_9: Self = Self(121);
    /// From here on a route is standard JSON.
    pub const V4_9_4: Self = Self(401);
    /// Stands for a gRPC client, whose SDK counts its versions in another way.
    pub const V5_0_0: Self = Self(413);
    /// From here on an orderly consumer counts the try that it gives up in `reconsumeTimes`.
    pub const V5_1_1: Self = Self(435);
    /// What every frame of ours announces: 5.2.0, the last release before ACL 2.0.
    pub const OURS: Self = Self(453);
    pub const OUR_NAME: &str = "V5_2_0";
}
