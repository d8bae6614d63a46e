//! The addresses of a white list: `10.0.0.1`, `10.0.*.*`, `10.0.0.1-9`, `10.0.0.{1,2}`, the same in
//! IPv6, `*`, and lists of them with commas between.

use std::net::IpAddr;
use std::ops::RangeInclusive;

/// The values that one number of an address may have.
type Part = Vec<RangeInclusive<u16>>;

/// One item of a white list, which remembers how it was written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addresses {
    text: String,
    /// Each has four parts, or eight.
    patterns: Vec<Vec<Part>>,
}

impl Addresses {
    pub const FORMS: &str =
        "an address such as 10.0.0.1, 10.0.*.*, 10.0.0.1-9, 10.0.0.{1,2} or fd00::1-ff";

    /// A blank matches nothing.
    pub fn parse(text: &str) -> Option<Self> {
        let mut patterns = Vec::new();
        for item in split_list(text) {
            match item {
                "*" | "*.*.*.*" | "*:*:*:*:*:*:*:*" => {
                    patterns.extend([4, 8].map(|parts| vec![vec![0..=u16::MAX]; parts]));
                }
                _ => patterns.push(pattern(item)?),
            }
        }
        let text = text.trim().to_owned();
        Some(Self { text, patterns })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        with_numbers(ip, |numbers| {
            let allows = |(part, number): (&Part, _)| part.iter().any(|it| it.contains(number));
            let mut alike = self.patterns.iter().filter(|it| it.len() == numbers.len());
            alike.any(|parts| parts.iter().zip(numbers).all(allows))
        })
    }
}

/// The items between commas. A comma inside braces belongs to its item.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let items = text.split(move |character| {
        is_inside = character == '{' || (is_inside && character != '}');
        character == ',' && !is_inside
    });
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// A listener on `::` sees an IPv4 client under a mapped address.
fn with_numbers<T>(ip: IpAddr, read: impl FnOnce(&[u16]) -> T) -> T {
    match ip.to_canonical() {
        IpAddr::V4(ip) => read(&ip.octets().map(u16::from)),
        IpAddr::V6(ip) => read(&ip.segments()),
    }
}

fn pattern(text: &str) -> Option<Vec<Part>> {
    if let Ok(ip) = text.parse() {
        return with_numbers(ip, |all| {
            Some(all.iter().map(|&it| vec![it..=it]).collect())
        });
    }
    if !text.contains(':') {
        let parts = text.split('.').map(|it| part(it, 10, u8::MAX.into()));
        return parts.collect::<Option<Vec<_>>>().filter(|it| it.len() == 4);
    }
    let groups = |text: &str| -> Option<Vec<Part>> {
        let groups = text.split(':').filter(|_| !text.is_empty());
        groups.map(|it| part(it, 16, u16::MAX)).collect()
    };
    let (head, filler, tail) = match text.split_once("::") {
        Some((head, tail)) => (groups(head)?, 0..=0, groups(tail)?),
        None => (groups(text)?, 0..=u16::MAX, Vec::new()),
    };
    let missing = 8usize.checked_sub(head.len() + tail.len())?;
    // Without `::`, only an address that ends in a wildcard or a range may stop early.
    let is_complete = match text.contains("::") {
        true => missing > 0,
        false => missing == 0 || text.rsplit(':').next()?.contains(['*', '-']),
    };
    is_complete.then(|| [head, vec![vec![filler]; missing], tail].concat())
}

fn part(text: &str, radix: u32, max: u16) -> Option<Part> {
    let number = |text: &str| {
        let digits = Some(text.trim()).filter(|it| !it.starts_with('+'))?;
        let number = u16::from_str_radix(digits, radix).ok();
        number.filter(|&it| it <= max)
    };
    if text == "*" {
        return Some(vec![0..=max]);
    }
    if let Some(list) = text.strip_prefix('{').and_then(|it| it.strip_suffix('}')) {
        let only = |text| number(text).map(|it| it..=it);
        return list.split(',').map(only).collect();
    }
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let range = number(low)?..=number(high)?;
    (!range.is_empty()).then(|| vec![range])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_its_addresses_and_no_others() {
        #[rustfmt::skip]
        let cases = [
            ("", "", "0.0.0.0 ::"),
            ("*", "1.2.3.4 fd00::1", ""),
            ("*.*.*.*", "1.2.3.4 fd00::1", ""),
            ("*:*:*:*:*:*:*:*", "1.2.3.4 fd00::1", ""),
            ("10.0.0.1", "10.0.0.1 ::ffff:10.0.0.1", "10.0.0.10 110.0.0.1 ::10.0.0.1 a:0:0:1::"),
            ("::ffff:10.0.0.1", "10.0.0.1", "10.0.0.2"),
            ("10.0.0.*", "10.0.0.0 10.0.0.255", "10.0.1.0"),
            ("10.*.*.*", "10.255.0.3", "11.0.0.0 100.0.0.0"),
            ("10.0.0.2-20", "10.0.0.2 10.0.0.20", "10.0.0.1 10.0.0.21 10.0.0.200"),
            ("10.0.3-5.*", "10.0.3.0 10.0.5.255", "10.0.2.255 10.0.6.0"),
            ("10.0.0.{1,30}", "10.0.0.1 10.0.0.30", "10.0.0.3 10.0.0.2"),
            ("10.0.0.1, 10.0.1.{7,8},fd00::2", "10.0.0.1 10.0.1.8 fd00::2", "10.0.0.7 fd00::1"),
            ("FD00:0:0:0:0:0:0:00A", "fd00::a", "fd00::10"),
            ("::1", "::1", "127.0.0.1 0.0.0.1"),
            ("::1-2", "::2", "::3 0.0.0.2"),
            ("fd00::5:*", "fd00::5:0 fd00::5:ffff", "fd00::6:0 fd00::1:5:0"),
            ("fd00::5:1-1f", "fd00::5:1 fd00::5:1f", "fd00::5:20 fd00::5:0"),
            ("fd00::1-200:*", "fd00::1:0 fd00::200:9", "fd00::201:0 fd00::9"),
            ("fd00::5:{1,a}", "fd00::5:1 fd00::5:a", "fd00::5:2"),
            ("fd00:1:2:*", "fd00:1:2:: fd00:1:2:3:4:5:6:7", "fd00:1:3::"),
        ];
        for (text, inside, outside) in cases {
            let addresses = Addresses::parse(text).expect(text);
            for (ips, expected) in [(inside, true), (outside, false)] {
                for ip in ips.split_whitespace() {
                    let found = addresses.contains(ip.parse().unwrap());
                    assert_eq!(found, expected, "{ip} in {text}");
                }
            }
        }
    }

    #[test]
    fn what_is_no_address_is_refused() {
        let texts = "localhost 10.0.0 10.0.* 10.0.0.1.2 10.0.0.256 10.0.0.0-256 10.0.0.2-1 \
            10.0.0.-1-9 10.0.0.+1 10.0.0.{} 10.0.0.{1 10.0.0.1,2} 10.0.0.0/8 10.0.0.1:80 10.0.0.1* \
            fd00:1 fd00::1::* fd00::g fd00::10000 1:2:3:4:5:6:7:8:* 1:2:3:4::5:6:7:* : :::";
        for text in texts.split_whitespace() {
            assert_eq!(Addresses::parse(text), None, "{text}");
        }
    }
}
