//! Plain HTTP within the guest, and the agent's metrics.

use super::*;
use std::collections::BTreeMap;

/// Returns the status and the body, or `None` if nothing answers.
pub fn http(method: &str, url: &str, body: &str) -> Option<(u16, String)> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).timeout_global(Some(PATIENCE));
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = ureq::http::Request::builder().method(method).uri(url).header("content-type", kind);
    let mut response = config.build().new_agent().run(request.body(body).unwrap()).ok()?;
    Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
}

pub struct Metrics {
    pub text: String,
    series: BTreeMap<String, f64>,
}

impl Metrics {
    pub fn scrape(address: &str) -> Self {
        let (status, text) =
            wait_for("the metrics port", || http("GET", &format!("http://{address}/metrics"), ""));
        assert_eq!(status, 200);
        let mut series = BTreeMap::new();
        for (name, value) in
            text.lines().filter_map(|line| line.strip_prefix("mountwarden_")?.rsplit_once(' '))
        {
            assert_eq!(series.insert(name.to_owned(), value.parse().unwrap()), None, "{name} is there twice");
        }
        Self { text, series }
    }

    /// Returns a series' value. `series` is written as in the metrics output, without the common prefix.
    pub fn get(&self, series: &str) -> Option<f64> {
        self.series.get(series).copied()
    }

    pub fn of_unit(&self, unit: &str, metric: &str) -> Option<f64> {
        let start = format!("unit_{metric}{{unit=\"{unit}\",");
        self.series.iter().find(|(name, _)| name.starts_with(&start)).map(|(_, value)| *value)
    }

    #[track_caller]
    pub fn assert_promtool_accepts(&self) {
        fs::write("/var/scratch/metrics", &self.text).unwrap();
        sh("promtool check metrics < /var/scratch/metrics");
    }
}
