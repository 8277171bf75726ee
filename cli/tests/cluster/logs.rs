//! Access logs and HAR files.

use serde_json::{Value, json};

use crate::{Folder, SITE, gives_the_site, is_refused, lines};

#[test]
fn envoy_has_its_size_after_its_flags() {
    gives_the_site(include_str!("cases/envoy-log.txt"));
    let istio = r#"[2026-03-01T09:00:00.120Z] "GET PATH?v=1 HTTP/2" 200 - via_upstream - "-" 31 SIZE 7 6 "-" "a b" "id""#;
    let failed =
        r#"[2026-03-01T09:00:01.000Z] "GET /x HTTP/2" 503 UF,URX reset - "no route" 0 91 7 - "-" "a" "id""#;
    gives_the_site(&(lines(istio) + failed)).says("with status 200: 1");
}

#[test]
fn s3_has_its_size_after_an_error_code() {
    gives_the_site(include_str!("cases/s3-log.txt"));
    let entry = |operation: &str, target: &str, sent: &str| {
        let start = "79a5 shop [01/Mar/2026:09:00:00 +0000] 192.0.2.9 arn:aws:iam::1:user/a 3E57";
        lines(&format!(
            r#"{start} {operation} key "GET {target} HTTP/1.1" 200 - {sent} SIZE 12 11 "-" "b" -"#
        ))
    };
    // One transfer is cut short, one names the bucket in its path, and one is for no object.
    let log = entry("WEBSITE.GET.OBJECT", "PATH", "17")
        + &entry("REST.GET.OBJECT", "/shopPATH", "SIZE")
        + &entry("REST.GET.BUCKET", "/shop?list-type=2", "SIZE");
    assert_eq!(gives_the_site(&log).map.len(), SITE.len());
}

#[test]
fn a_w3c_log_names_its_columns() {
    gives_the_site(include_str!("cases/w3c-log.txt"));
    let cloudfront =
        "#Version: 1.0\n#Fields: date x-edge-location sc-bytes cs-method cs-uri-stem sc-status cs-uri-query\n"
            .to_owned() + &lines("2026-03-01\tFRA2\tSIZE\tGET\t/a%2520bPATH\t200\tv=1");
    assert!(gives_the_site(&cloudfront).map.contains_key("/a%20b/index.html"));

    // IIS starts again with new columns when its settings change.
    let iis = "#Software: Microsoft Internet Information Services 10.0\n\
               #Fields: time cs-method cs-uri-stem cs(User-Agent) sc-status cs-bytes sc-bytes\n"
        .to_owned()
        + &lines("09:00:00 GET /a+bPATH odd\"agent 200 400 17")
        + "#Fields: sc-bytes sc-status cs(User-Agent) cs-uri-stem cs-method\n"
        + &lines("SIZE 200 \"an \"\"odd\"\" agent\" /a+bPATH GET")
        + "900 404 - /gone GET\n900 200 - /form POST\n900 20";
    let clustered = gives_the_site(&iis);
    assert!(clustered.map.contains_key("/a%20b/index.html"));
    clustered.says("left out line 14");

    is_refused("#Fields: date cs-uri-stem sc-bytes\n2026-03-01 /a 5\n", &["line 1", "lacks `sc-status`"]);
}

#[test]
fn json_lines_are_read_by_their_names() {
    gives_the_site(include_str!("cases/json-log.txt"));
    for entry in [
        r#"{"DownstreamContentSize":SIZE,"DownstreamStatus":200,"OriginContentSize":1,"RequestContentSize":0,"RequestMethod":"GET","RequestPath":"PATH?a"}"#,
        r#"{"request":"GET PATH HTTP/2.0","status":"200","bytes_sent":"999999","body_bytes_sent":"SIZE"}"#,
        r#"{"request_method":"GET","uri":"/index.php","request_uri":"PATH","args":"","status":200,"bytes":SIZE}"#,
        r#"{"method":"GET","path":"PATH","response_code":200,"bytes_received":3,"bytes_sent":SIZE}"#,
    ] {
        let others = lines(&entry.replace("PATH", "/newPATH").replace("GET", "PUT"))
            + &lines(&entry.replace("PATH", "/oldPATH").replace("200", "404"));
        let log =
            format!("{{\"level\":\"info\",\"msg\":\"serving\"}}\n{}{others}{}", lines(entry), &entry[..30]);
        gives_the_site(&log).says("lines left out: 2");
    }
    is_refused(&lines(r#"{"path":"PATH","size":SIZE}"#), &["line 1", "has no status"]);
    is_refused(
        r#"{"log":"::1 - - [t] \"GET / HTTP/1.1\" 200 5\n","stream":"stdout"}"#,
        &["Docker", "jq -j .log"],
    );
}

#[test]
fn a_log_without_sizes_gives_only_weights() {
    let flask = include_str!("cases/log-without-sizes.txt");
    is_refused(flask, &["records no sizes", "Flask"]);
    let iis = "#Fields: cs-method cs-uri-stem sc-status time-taken\n".to_owned() + &lines("GET PATH 200 15");
    is_refused(&iis, &["records no sizes", "sc-bytes"]);
    is_refused(&lines(r#"{"uri":"PATH","status":200,"request_length":SIZE}"#), &["records no sizes"]);

    let folder = Folder::with_input(lines("SIZE PATH"));
    for log in [flask, &iis] {
        folder.write("log", log);
        assert_eq!(folder.cluster("--min-size 2 --weights log").json["objective"], "popularity");
    }
}

#[test]
fn a_size_among_other_numbers_gets_a_note() {
    let log = lines(r#"::1 - - [01/Mar/2026:09:00:00 +0000] "GET PATH HTTP/1.1" 200 SIZE 1520"#);
    gives_the_site(&log).says("the first was taken as the size");
}

#[test]
fn other_logs_are_named() {
    for (entry, name) in [
        (
            r#"h2 2026-03-01T09:00:00Z app/lb/50dc 192.0.2.1:9 10.0.0.1:80 0.000 0.001 0.000 200 200 34 SIZE "GET https://a:443PATH HTTP/2.0" "b""#,
            "AWS load balancer",
        ),
        (
            "1772355600.120 180 192.0.2.1 TCP_MISS/200 SIZE GET http://aPATH - DIRECT/192.0.2.2 text/html",
            "Squid",
        ),
        (
            r#"Mar 1 09:00:00 lb haproxy[14]: 192.0.2.1:9 [01/Mar/2026:09:00:00.655] in out/a 10/0/30/69/109 200 SIZE - - ---- 1/1/1/1/0 0/0 "GET PATH HTTP/1.1""#,
            "HAProxy",
        ),
        (r#"1772355600 "GET PATH HTTP/1.1" 200 SIZE 15"#, "a format of its own"),
        ("2026-03-01 09:00:00 GET PATH 200 SIZE 15", "more than a size and a path"),
    ] {
        is_refused(&lines(entry), &[name, "`path` and `bytes`"]);
    }
}

fn har_entry(url: &str, response: Value) -> Value {
    let request = json!({"method": "GET", "url": url});
    json!({"pageref": "page_1", "startedDateTime": "2026-03-01T10:00:00.120+01:00", "time": 8.5, "request": request, "response": response})
}

#[test]
fn a_har_file_gives_the_site_s_own_objects_as_they_were_sent() {
    let [index, about, report, photo] = SITE.map(|(path, _)| format!("https://shop.example{path}"));
    let mut cached = har_entry("https://shop.example/cached.css", json!({"status": 200, "bodySize": 77}));
    cached["_fromCache"] = "disk".into();
    let entries = [
        har_entry("http://example.org/", json!({"status": 301, "bodySize": 160})),
        har_entry(
            &index,
            json!({"status": 200, "bodySize": 5200, "content": {"size": 90_000, "text": "<p>"}}),
        ),
        har_entry(&about, json!({"status": 200, "bodySize": -1, "headersSize": -1, "_transferSize": 6100})),
        har_entry(
            &report,
            json!({"status": 200, "bodySize": null, "headersSize": 300, "_transferSize": 240_300}),
        ),
        har_entry(&photo, json!({"status": 200, "bodySize": 310_000})),
        har_entry(&photo, json!({"status": 200, "bodySize": 0, "content": {"size": 400_000}})),
        har_entry("https://shop.example/blocked", json!({"status": 0, "bodySize": -1})),
        har_entry("https://ads.example/a.js", json!({"status": 200, "bodySize": 700})),
        har_entry("data:image/png;base64,AAAA", json!({"status": 200, "bodySize": 3})),
        cached,
    ];
    let har = json!({"log": {"version": "1.2", "entries": entries}});
    gives_the_site(&format!("{har}")).says("not for a page's own host: 2");
    gives_the_site(&format!("{har:#}")).says("for want of a size: 1");
    is_refused(&format!("{har:#}")[..900], &["not a whole HAR file", "line"]);
    is_refused(&format!("{entries:#}", entries = har["log"]["entries"]), &["JSON document", "jq"]);
}

#[test]
fn a_last_line_that_stops_within_its_size_is_left_out() {
    let start = r#"192.0.2.9 - - [01/Mar/2026:09:00:00 +0000] "GET PATH HTTP/1.1" 200 SIZE"#;
    let cut = start.replace("PATH", "/large").replace("SIZE", "98");
    gives_the_site(&(lines(&format!(r#"{start} "-" "curl""#)) + &cut)).says("left out line 5");
    gives_the_site(lines(start).trim_end());
}
