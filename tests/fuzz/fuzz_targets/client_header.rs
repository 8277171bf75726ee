//! A client's HTTP under `serve --client-header`: every request that a back end finds names that client, and no other.

#![no_main]

#[path = "../../../guest-driver/proxy/src/http"]
#[expect(dead_code, reason = "indicators are not checked here")]
mod http {
    mod framing;
    mod list;
    mod parser;
    mod rewrite;
    mod rewrite_check;

    /// What a mutation is unlikely to find by itself. A byte from 0xe0 up stands for one.
    const PHRASES: [&str; 12] = [
        "GET / HTTP/1.1\r\n",
        "PUT / HTTP/1.1\r\n",
        "Transfer-Encoding: chunked\r\n",
        "Content-Length: ",
        "Connection: ",
        "Upgrade: ",
        "websocket",
        "Pacer-Client",
        "x_forwarded_for",
        ": root\r\n",
        "0\r\n",
        "\r\n",
    ];

    pub(crate) fn run(step: u8, bytes: &[u8]) {
        let expand = |byte| {
            let phrase = u8::checked_sub(byte, 0xe0).and_then(|index| PHRASES.get(usize::from(index)));
            phrase.map_or(vec![byte], |phrase| phrase.as_bytes().to_vec())
        };
        rewrite_check::check(
            &bytes.iter().copied().flat_map(expand).collect::<Vec<_>>(),
            usize::from(step) + 1,
        );
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Expanded, more could exceed the limit on what follows an upgrade, at a point that depends on the split.
    if let [step, bytes @ ..] = &bytes[..bytes.len().min(2_000)] {
        http::run(*step, bytes);
    }
});
