// Prometheus metrics of the CSI calls.

package driver

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"mountwarden.invalid/csi-driver/internal/volume"
)

// callMetrics has the name, labels and buckets that kubernetes-csi's csi-lib-utils gives to a plugin. That library
// would bring Kubernetes' component-base to every node.
type callMetrics struct {
	durations *prometheus.HistogramVec
}

func newCallMetrics() callMetrics {
	return callMetrics{prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:        "csi_plugin_operations_seconds",
		Help:        "The duration of the CSI calls that the driver has answered.",
		ConstLabels: prometheus.Labels{"driver_name": volume.DriverName},
		Buckets:     []float64{.1, .25, .5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600},
	}, []string{"method_name", "grpc_status_code"})}
}

// observe sees only registered methods, so a caller cannot add label values.
func (m callMetrics) observe(ctx context.Context, request any, call *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	began := time.Now()
	reply, err := handle(ctx, request)
	m.durations.WithLabelValues(call.FullMethod, status.Code(err).String()).Observe(time.Since(began).Seconds())
	return reply, err
}

// Metrics serves /metrics.
func (d *Driver) Metrics() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(d.metrics.durations)
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return routes
}
