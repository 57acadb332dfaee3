//! Both directions: spellings of one body are equal, and different bodies are not.

use std::collections::BTreeMap;

use http::HeaderValue;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::Kind;

const JSON: &str = "application/json";

fn form(content_type: &str, body: impl AsRef<[u8]>) -> (u8, Vec<u8>) {
    let content_type = HeaderValue::from_str(content_type).unwrap();
    crate::fuzzing::canonical(&content_type, body.as_ref())
}

#[test]
fn json_is_known_by_any_spelling_of_its_type() {
    for content_type in [
        "Application/JSON",
        " application/json ; Charset=\"UTF-8\";",
        "application/vnd.api+json;v=2",
    ] {
        assert_eq!(
            form(content_type, r#"{"b":1, "a":2}"#),
            form(JSON, r#"{"a":2,"b":1}"#)
        );
    }
    for other in [
        "text/plain",
        "application/jsonl",
        "application/json;charset=latin1",
        "",
    ] {
        assert_eq!(form(other, "[1, 2]"), (Kind::Raw as u8, b"[1, 2]".into()));
    }
}

#[test]
fn the_form_of_json_is_fixed() {
    let body =
        r#" {"é":"\u0022\n\/", "ab":[ 1.0, {} ], "a" :{"y":null,"x":[]}, "":"\ud83d\ude00"} "#;
    let expected = "{\"\":\"😀\",\"a\":{\"x\":[],\"y\":null},\"ab\":[1.0,{}],\"é\":\"\\\"\n/\"}";
    assert_eq!(form(JSON, body).1, expected.as_bytes());
}

#[test]
fn doubtful_json_is_compared_as_bytes() {
    let deep = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(form(JSON, deep(128)).0, Kind::Json as u8);
    let (too_deep, far_too_deep) = (deep(129), r#"{"a":"#.repeat(200_000));
    let texts = [
        r#"{"a":1,"a":2}"#,
        r#"{"a":1,"b":0,"\u0061":1}"#,
        r#"[{"a":1,"a":1}]"#,
        &too_deep,
        &far_too_deep,
        r#""\ud800""#,
        r#""\udc00""#,
        r#""\ud800\u0041""#,
        r#""\u+041""#,
        r#""\x""#,
        "\"\n\"",
        "\"a",
        "\u{feff}1",
        "",
        "01",
        "1.",
        "-",
        "+1",
        "1e",
        "1 2",
        "[1,]",
        "{,}",
        "{1:2}",
        "nul",
        "truex",
        "NaN",
        "1\x0c",
    ];
    for body in texts
        .map(str::as_bytes)
        .into_iter()
        .chain([&b"\"\xff\""[..]])
    {
        assert!(
            form(JSON, body) == (Kind::Raw as u8, body.into()),
            "{}",
            body.escape_ascii()
        );
    }
}

#[test]
fn numbers_are_their_text() {
    let numbers = [
        "1",
        "1.0",
        "1e0",
        "1E0",
        "0",
        "-0",
        "1e400",
        "1e401",
        "\"1\"",
        "9007199254740992",
        "9007199254740993",
        "0.10000000000000000001",
        "0.1",
        "[1,2]",
        "[12]",
        "100000000000000000000000000000000000000001",
        "100000000000000000000000000000000000000002",
    ];
    let forms = BTreeMap::from(numbers.map(|number| (form(JSON, number), ())));
    assert_eq!(forms.len(), numbers.len());
}

#[test]
fn a_long_object_is_compared_in_full() {
    let long = "x".repeat(3000);
    let body = |first: &str, second: &str| {
        form(
            JSON,
            format!(r#"[{{"k":{{{first},"long":"{long}",{second}}}}}]"#),
        )
    };
    assert_eq!(body(r#""a":1"#, r#""z":2"#), body(r#""z":2"#, r#""a":1"#));
    assert_ne!(body(r#""a":1"#, r#""z":2"#), body(r#""a":1"#, r#""z":3"#));
    // It is not copied again by each object around it.
    assert!(body(r#""a":1"#, r#""z":2"#).1.len() < 64);
}

#[test]
fn doubtful_multipart_is_compared_as_bytes_with_its_boundary() {
    let with = |boundary: &str, body: &str| form(&format!("multipart/form-data; {boundary}"), body);
    let clean = "--b\r\n\r\n1\r\n--b--\r\n";
    assert_eq!(with("boundary=b", clean).0, Kind::Multipart as u8);
    assert_eq!(
        with("BOUNDARY=\"b\";", clean.trim_end()),
        with("boundary=b", clean)
    );
    assert_ne!(
        with("boundary=b; charset=latin1", clean),
        with("boundary=b", clean)
    );
    for body in [
        "--b\r\n\r\n1\n--b\r\n\r\n2\r\n--b--",
        "--b\r\n\r\n1\r\n--bb\r\n--b--",
        "--b \r\n\r\n1\r\n--b--",
        "--b\r\n\r\n1\r\n",
        "--b\r\n\r\n1\r\n--b--\r\n--b\r\n",
        "--b\r\n\r\n1\r\n--b--x",
        "--",
        "",
    ] {
        assert_eq!(
            with("boundary=b", body).0,
            Kind::RawMultipart as u8,
            "{body:?}"
        );
        assert_ne!(with("boundary=b", body), with("boundary=c", body));
    }
    for boundary in ["", "boundary=", "boundary=b; boundary=c"] {
        assert_eq!(with(boundary, clean).0, Kind::RawMultipart as u8);
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Json {
    Bare(&'static str),
    Text(String),
    Array(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

/// From few parts, so that two values often differ in only one.
fn json() -> impl Strategy<Value = Json> {
    let text = "(common_prefix)?[a1\"\\\\/\\n\\x00é😀{]{0,2}";
    let bare = prop::sample::select(vec!["1", "11", "1.0", "-1e+1", "true", "false", "null"]);
    let leaf = prop_oneof![bare.prop_map(Json::Bare), text.prop_map(Json::Text)];
    leaf.prop_recursive(4, 24, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Json::Array),
            prop::collection::btree_map(text, inner, 0..5).prop_map(Json::Object),
        ]
    })
}

/// With random spacing, escapes and order.
fn spell(json: &Json, random: &mut StdRng) -> String {
    let text = match json {
        Json::Bare(text) => text.to_string(),
        Json::Text(text) => {
            let spell_character = |character: char| match random.random() {
                true => serde_json::to_string(&character)
                    .map(|quoted| quoted[1..quoted.len() - 1].into())
                    .unwrap(),
                false => (character.encode_utf16(&mut [0; 2]).iter())
                    .map(|unit| format!("\\u{unit:04X}"))
                    .collect::<String>(),
            };
            format!(
                "\"{}\"",
                text.chars().map(spell_character).collect::<String>()
            )
        }
        Json::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell(item, random)).collect();
            format!("[{}]", items.join(","))
        }
        Json::Object(members) => {
            let mut members: Vec<_> = (members.iter())
                .map(|(name, value)| {
                    spell(&Json::Text(name.clone()), random) + ":" + &spell(value, random)
                })
                .collect();
            members.shuffle(random);
            format!("{{{}}}", members.join(","))
        }
    };
    let mut space = || *["", "", " ", "\r\n\t"].choose(random).unwrap();
    format!("{}{text}{}", space(), space())
}

fn multipart(boundary: &str, parts: &[String]) -> (u8, Vec<u8>) {
    let parts: String = parts
        .iter()
        .map(|part| format!("--{boundary}\r\n{part}\r\n"))
        .collect();
    form(
        &format!("multipart/form-data; boundary={boundary}"),
        format!("{parts}--{boundary}--\r\n"),
    )
}

fn parts() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec("(a|\r\n|-){0,3}", 0..3)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn json_is_equal_exactly_if_its_values_are(a in json(), b in json(), seed: u64) {
        let mut random = StdRng::seed_from_u64(seed);
        let [first, again, other] = [&a, &a, &b].map(|json| form(JSON, spell(json, &mut random)));
        prop_assert_eq!(&first, &again);
        prop_assert_eq!(first == other, a == b);
    }

    #[test]
    fn a_changed_byte_changes_the_form_unless_another_parser_sees_no_change(
        json in json(),
        seed: u64,
        at: prop::sample::Index,
        byte in prop::sample::select(&br#"01a"\,:[]{} e-"#[..]),
    ) {
        let body = spell(&json, &mut StdRng::seed_from_u64(seed)).into_bytes();
        let mut changed = body.clone();
        *at.get_mut(&mut changed) = byte;
        if form(JSON, &body) == form(JSON, &changed) {
            let parse = |body| serde_json::from_slice::<serde_json::Value>(body).unwrap();
            prop_assert_eq!(parse(&body), parse(&changed));
        }
    }

    #[test]
    fn multipart_is_equal_exactly_if_its_parts_are(
        a in parts(),
        b in parts(),
        boundaries in prop::array::uniform3("-{0,3}[x-z]{1,3}"),
    ) {
        let first = multipart(&boundaries[0], &a);
        prop_assert_eq!(&first, &multipart(&boundaries[1], &a));
        prop_assert_eq!(first == multipart(&boundaries[2], &b), a == b);
    }
}
