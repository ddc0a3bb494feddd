package driver

import (
	"context"
	"log/slog"
	"time"
)

// patience is how long a wait is normal. An install or an upgrade starts the agent and the driver in any order.
const patience = 2 * time.Minute

// retry calls try until it succeeds, and returns false if ctx ends first. It logs a repeated error only once, and
// once more as a warning if it outlasts patience.
func retry(ctx context.Context, message string, interval time.Duration, try func() error) bool {
	began, level := time.Now(), slog.LevelInfo
	for last := ""; ; {
		err := try()
		if err == nil {
			return true
		}
		if level == slog.LevelInfo && time.Since(began) > patience {
			level, last = slog.LevelWarn, ""
		}
		if ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			slog.Log(ctx, level, message, "cause", err)
		}
		if !sleep(ctx, interval) {
			return false
		}
	}
}

// sleep returns false if ctx ends first.
func sleep(ctx context.Context, interval time.Duration) bool {
	select {
	case <-time.After(interval):
		return true
	case <-ctx.Done():
		return false
	}
}
